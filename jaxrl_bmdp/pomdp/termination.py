"""Episodes that end before the horizon, in the data and in a learned model.

Ending is an outcome of a state and an action, as the reward is. A learner counts it in a second
set of reward bins, and ignores the observations from there on. Its model then gets one absorbing
end state, which alone emits one more symbol.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp.core.protocols import END_PREDICATES, Environment
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.basis import Basis
from jaxrl_bmdp.pomdp.model import Model


def can_end_early(env: Environment) -> bool:
    """Whether `env` has `is_terminal` or `is_truncated`."""
    return any(getattr(env, name, None) is not None for name in END_PREDICATES)


def merge_end_flags(episodes: Trajectories, like: Trajectories) -> Trajectories:
    """Marks every end before the horizon in `terminated`, if the buffer `like` has that field.

    A truncation counts too, since the model must predict the returns that `evaluate` measures.
    """
    is_played = episodes.is_played
    has_ended = episodes.is_terminal | ~is_played | ~jnp.roll(is_played, -1, axis=-1)
    return episodes.replace(terminated=None if like.terminated is None else has_ended, lengths=None)


def get_live_mask(episodes: Trajectories) -> Array:
    """`[N, H + 1]` whether each observation precedes the end, after `merge_end_flags`."""
    if episodes.terminated is None:
        return jnp.ones(episodes.observations.shape[:2], bool)
    return jnp.pad(~episodes.terminated, ((0, 0), (1, 0)), constant_values=True)


def replace_ended_observations(
    episodes: Trajectories, end_observation: Array | int
) -> Trajectories:
    """Replaces the terminal observation and its padding by the end state's."""
    is_live = jnp.expand_dims(get_live_mask(episodes), range(2, episodes.observations.ndim))
    return episodes.replace(observations=jnp.where(is_live, episodes.observations, end_observation))


def shift_ending_bins(bins: Array, episodes: Trajectories, bin_count: int) -> Array:
    """Moves the `[N, H]` reward bins of the steps that end an episode up by `bin_count`."""
    return bins if episodes.terminated is None else bins + bin_count * episodes.terminated


def compute_end_probabilities(reward_bins: Array) -> Array:
    """`[...]` the mass in the second half of `[..., 2 B]` histograms."""
    # A sum that rounds to over 1 would give negative transition probabilities.
    return jnp.minimum(jnp.split(reward_bins, 2, axis=-1)[1].sum(-1), 1)


def append_end_entry(table: Array, end_probabilities: Array | float = 0.0) -> Array:
    """Adds a last row and column to `[..., R, C]` distributions. That row is certain to end."""
    ending = jnp.broadcast_to(jnp.asarray(end_probabilities, table.dtype), table.shape[:-1])
    rows = jnp.concatenate([table * (1 - ending[..., None]), ending[..., None]], axis=-1)
    last_row = jnp.zeros_like(rows[..., :1, :]).at[..., -1].set(1)
    return jnp.concatenate([rows, last_row], axis=-2)


def append_end_value(values: Array) -> Array:
    """Adds a 0 for the end state to `[..., S]` `values`."""
    return jnp.concatenate([values, jnp.zeros_like(values[..., :1])], axis=-1)


def append_end_state(model: Model, end_probabilities: Array) -> Model:
    """The model that enters a last, absorbing state with the `[L, A, S]` `end_probabilities`."""
    return model.replace(
        start=append_end_value(model.start),
        transitions=append_end_entry(model.transitions, end_probabilities),
        emissions=append_end_entry(model.emissions),
        first_emissions=append_end_entry(model.first_emissions),
        rewards=append_end_value(model.rewards),
        basis=model.basis and TerminalBasis.create(model.basis),
    )


@stored("pomdp.terminal_basis")
class TerminalBasis(Basis):
    """The densities of `live`, and for the end state a point mass far from all of them."""

    live: Basis

    @classmethod
    def create(cls, live: Basis) -> TerminalBasis:
        scale = live.scales.mean(0, keepdims=True)
        point = (live.means + 10 * live.scales).max(0, keepdims=True) + 1
        return cls(
            jnp.concatenate([live.means, point]), jnp.concatenate([live.scales, scale]), live
        )

    def sample(self, key: Array, index: Array) -> Array:
        is_end = index == len(self.live.means)
        return jnp.where(is_end, self.means[-1], self.live.sample(key, index * ~jnp.bool(is_end)))

    def log_densities(self, obs: Array) -> Array:
        is_end = (obs == self.flat[0][-1]).all(-1, keepdims=True)
        live = jnp.where(is_end, -jnp.inf, self.live.log_densities(obs))
        return jnp.concatenate([live, jnp.where(is_end, 0, -jnp.inf).astype(live.dtype)], axis=-1)

    def points(self, count: int) -> Array:
        points = self.live.points(count)
        return jax.lax.concatenate([points, jnp.zeros_like(points[:1]) + self.flat[0][-1]], 0)
