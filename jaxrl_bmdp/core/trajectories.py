"""Recorded episodes, as `rollout` returns them and `solve_offline` takes them."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp.core.episode_logs import pad_episodes
from jaxrl_bmdp.io.tags import stored


@stored("core.trajectories")
class Trajectories(struct.PyTreeNode):
    """B episodes of up to H actions. The steps after the end of an episode are padding.

    Attributes:
        observations: `[B, H + 1, ...]`, from the first to the one after the last action.
        actions: `[B, H]`.
        rewards: `[B, H]`, undiscounted.
        lengths: `[B]` the number of actions in each episode, if episodes can be truncated. It is
            keyword-only.
        terminated: `[B, H]` whether the episode had terminated after each action, if episodes can
            terminate.
    """

    observations: Array
    actions: Array
    rewards: Array
    lengths: Array | None = struct.field(default=None, kw_only=True)
    terminated: Array | None = None

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Any], *, observation_space: Any = None
    ) -> Trajectories:
        """Pads episodes of any lengths to the longest, as NumPy arrays.

        Padding repeats the last observation, with action 0 and reward 0. An episode whose last
        step is not a termination counts as truncated.

        Args:
            episodes: A Minari dataset, or dicts or objects with Minari's fields: T + 1
                `observations`, T `actions` and `rewards`, and optionally T `terminations` and
                `truncations`.
            observation_space: A Gymnasium space, by default the dataset's. Observations are then
                encoded as by `from_gymnasium`, which dict and tuple observations require.

        >>> short = dict(observations=[0, 1], actions=[1], rewards=[2.0], terminations=[True])
        >>> long = dict(observations=[0, 0, 0], actions=[0, 0], rewards=[0.0, 0.0])
        >>> Trajectories.from_episodes([short, long]).is_played.tolist()
        [[True, False], [True, True]]
        """
        fields: dict[str, Any] = pad_episodes(episodes, observation_space)
        return cls(**fields)

    @property
    def is_terminal(self) -> Array:
        """`[B, H]` like `terminated`, also if that is `None` or marks only the last step."""
        if self.terminated is None:
            return jnp.zeros(self.actions.shape, bool)
        steps = jnp.arange(self.actions.shape[-1])
        return steps >= jnp.where(self.terminated, steps, len(steps)).min(-1, keepdims=True)

    @property
    def is_played(self) -> Array:
        """`[B, H]` whether a step is part of its episode, and not padding."""
        steps = jnp.arange(self.actions.shape[-1])
        is_played = (steps == 0) | ~self.is_terminal[..., steps - 1]
        return is_played if self.lengths is None else is_played & (steps < self.lengths[..., None])
