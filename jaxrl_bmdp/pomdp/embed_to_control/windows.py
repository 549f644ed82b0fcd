"""Forced action windows, and the episodes that play them."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp.core.protocols import Environment, Policy, PyTree
from jaxrl_bmdp.core.rollout import (
    Trajectories,
    init_policy_memory,
    play_episodes,
    record_step,
    stack_steps,
    start_episodes,
)
from jaxrl_bmdp.io.tags import stored

MAX_CELLS = 2**24


@stored("pomdp.etc.windows")
class Windows(struct.PyTreeNode):
    """The shape of the data. One iteration plays every window of actions at every layer.

    The window of layer h forces the n actions from h - `past` to h + `future`, and contains n + 1
    observations. Its index is h A^n plus the index of its actions.
    """

    horizon: int = struct.field(pytree_node=False)
    num_actions: int = struct.field(pytree_node=False)
    num_symbols: int = struct.field(pytree_node=False)
    future: int = struct.field(pytree_node=False)
    past: int = struct.field(pytree_node=False)

    @property
    def length(self) -> int:
        """The number of actions in a window (n)."""
        return self.past + self.future + 1

    @property
    def count_per_layer(self) -> int:
        """The number of action sequences, A^n."""
        return self.num_actions**self.length

    @property
    def count(self) -> int:
        """The number of windows, which is the number of episodes in one iteration."""
        return self.horizon * self.count_per_layer

    def list_test_indices(self) -> np.ndarray:
        """`[count]` window indices. The first half are past the horizon, and force nothing."""
        indices = np.random.default_rng(0).permutation(self.count)
        indices[: self.count // 2] = (self.horizon + self.past) * self.count_per_layer
        return indices

    def check_size(self, symbols_name: str) -> None:
        """Refuses windows whose densities have more than `MAX_CELLS` entries."""
        size = f"{self.horizon} x {self.num_actions}^{self.length}"
        size += f" x {self.num_symbols}^{self.length + 1}"
        if self.length < 64:
            if (cell_count := self.count * self.num_symbols ** (self.length + 1)) <= MAX_CELLS:
                return
            size += f" = {cell_count:,}"
        raise ValueError(
            f"future={self.future} and past={self.past} need {size} window cells, and the limit "
            f"is {MAX_CELLS:,}; lower future, past or {symbols_name}, or use pomdp.solve"
        )


class _WindowPolicy(struct.PyTreeNode):
    """Follows `roll_in`, forces the window whose index is in its memory, then acts uniformly."""

    roll_in: Policy
    uses_roll_in: ArrayLike
    windows: Windows

    def init(self, key: Array) -> PyTree:
        return jax.random.randint(key, (), 0, self.windows.count), self.roll_in.init(key)

    def act(self, key: Array, memory: PyTree, obs: Array, layer: Array) -> tuple[Array, PyTree]:
        (index, roll_in_memory), windows = memory, self.windows
        action_count, length = windows.num_actions, windows.length
        planned, roll_in_memory = self.roll_in.act(key, roll_in_memory, obs, layer)
        offset = layer - index // windows.count_per_layer + windows.past
        digit = jnp.clip(length - 1 - offset, 0, length - 1)
        forced = index // action_count**digit % action_count
        uniform = jax.random.randint(make_philox_key(key), (), 0, action_count, jnp.int32)
        unforced = jnp.where(self.uses_roll_in & (offset < 0) & (planned >= 0), planned, uniform)
        is_forced = (offset >= 0) & (offset < length)
        return jnp.where(is_forced, forced, unforced), (index, roll_in_memory)


def collect_episodes(
    key: Array,
    env: Environment,
    roll_in: Policy,
    windows: Windows,
    indices: Array,
    uses_roll_in: ArrayLike = True,
) -> Trajectories:
    """Lines 4 to 7 of Algorithm 1: one episode for each of the window `indices`.

    Args:
        uses_roll_in: If false, uniform actions replace those of `roll_in`.

    Returns:
        The episodes, with each observation flattened.
    """
    episodes = start_episodes(key, env, len(indices))
    memory = indices, init_policy_memory(roll_in, episodes)
    last, steps = play_episodes(
        env, _WindowPolicy(roll_in, uses_roll_in, windows), episodes, record_step, memory=memory
    )
    batch = stack_steps(steps, last)
    return batch.replace(observations=batch.observations.reshape(len(indices), env.horizon + 1, -1))
