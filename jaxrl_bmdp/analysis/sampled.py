"""The quality of a learned cover or decoder, measured against the true latent states."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp.analysis.exact import best_reach, check_epsilon, get_latent_model
from jaxrl_bmdp.core import rollout
from jaxrl_bmdp.core.formatting import format_fields
from jaxrl_bmdp.core.policies import RollIn
from jaxrl_bmdp.core.protocols import Cover, Environment
from jaxrl_bmdp.core.validation import (
    check_cover,
    check_env,
    check_index,
    check_key,
    check_size,
)
from jaxrl_bmdp.envs.layered import BlockMDP
from jaxrl_bmdp.io.tags import stored


@stored("analysis.cover_quality")
class CoverQuality(struct.PyTreeNode):
    """A cover against Definition 2.1 of the MusIK paper.

    Attributes:
        alpha: `[H]` the lowest ratio of `reached` to `best`, over the states whose `best` is at
            least epsilon. It is 1 in a layer that has none.
        standard_error: `[H]` the sampling error of that state's ratio.
        reached: `[H, S]` the probability of each true state, maximised over the cover's policies.
        best: `[H, S]` the same, maximised over all policies.
    """

    alpha: Array
    standard_error: Array
    reached: Array
    best: Array

    def __repr__(self) -> str:
        return format_fields(self)


@jit(static_argnums=4)
def _roll_in(
    key: Array, env: Environment, cover: Cover, layer: Array, episodes_per_policy: int
) -> rollout.Episodes:
    """Plays `episodes_per_policy` episodes of every cover policy, up to `layer`."""
    episode_key, memory_key = jax.random.split(key)
    indices = jnp.repeat(jnp.arange(cover.num_states, dtype=jnp.int32), episodes_per_policy)
    policy = RollIn(cover, layer)
    memory = jax.vmap(policy.init_for_index)(jax.random.split(memory_key, indices.size), indices)
    episodes = rollout.start_episodes(episode_key, env, indices.size)
    return rollout.advance_episodes(env, policy, episodes, until=layer, memory=memory)[0]


def cover_quality(
    key: Array, env: BlockMDP, cover: Cover, *, epsilon: float = 0.05, episodes: int = 1000
) -> CoverQuality:
    """Measures the alpha for which `cover` is an (alpha, `epsilon`)-cover of each layer.

    Args:
        episodes: The number of episodes for each policy of each layer.
    """
    check_epsilon(epsilon)
    best, episodes = best_reach(env), check_size("episodes", episodes)
    reached = _estimate_reach(check_key(key), check_env(env), check_cover(cover, env), episodes)
    return _compute_quality(reached, best, epsilon, episodes)


@jax.jit
def _compute_quality(reached: Array, best: Array, epsilon: float, episodes: int) -> CoverQuality:
    is_counted = (best >= epsilon) & (best > 0)
    divisor = jnp.where(is_counted, best, 1)
    ratio = jnp.where(is_counted, reached / divisor, jnp.inf)
    error = is_counted * jnp.sqrt(reached * (1 - reached) / episodes) / divisor
    worst = ratio.argmin(axis=1, keepdims=True)
    return CoverQuality(
        alpha=jnp.minimum(ratio.min(axis=1), 1),
        standard_error=jnp.take_along_axis(error, worst, axis=1)[:, 0],
        reached=reached,
        best=best,
    )


@jit(static_argnums=3)
def _estimate_reach(key: Array, env: Environment, cover: Cover, episodes_per_policy: int) -> Array:
    def estimate_layer(layer: Array) -> Array:
        episodes = _roll_in(jax.random.fold_in(key, layer), env, cover, layer, episodes_per_policy)
        states = jnp.where(episodes.is_running, episodes.state.latent, -1)
        states = states.reshape(-1, episodes_per_policy)
        return jax.nn.one_hot(states, get_latent_model(env).num_states).mean(axis=1).max(axis=0)

    return jax.lax.map(estimate_layer, jnp.arange(env.horizon, dtype=jnp.int32))


def confusion(
    key: Array,
    env: BlockMDP,
    cover: Cover,
    decode: Callable[[Array, Array], Array],
    *,
    layer: int,
    episodes: int = 1000,
) -> Array:
    """`[true states, codes]` the fraction of a layer's observations with each state and code.

    Episodes that have ended are left out, so the table is zero if all have.

    Args:
        cover: Supplies the observations, from `episodes` episodes of each of its policies.
        decode: Maps a layer and one observation to a code below `cover.num_states`.
    """
    num_states = get_latent_model(env).num_states
    check_index("layer", layer, env.horizon)
    arguments = (check_key(key), check_env(env), check_cover(cover, env), jnp.int32(layer))
    batch = _roll_in(*arguments, check_size("episodes", episodes))
    codes = jax.vmap(decode, in_axes=(None, 0))(batch.layer, batch.obs)
    is_valid = codes.ndim == 1 and jnp.issubdtype(codes.dtype, jnp.integer)
    codes = jnp.where(batch.is_running, codes, 0) if is_valid else codes
    if not is_valid or not (is_traced(codes) or np.isin(codes, range(cover.num_states)).all()):
        raise ValueError(f"decode must return one integer code from 0 to {cover.num_states - 1}")
    table = jnp.zeros((num_states, cover.num_states))
    table = table.at[batch.state.latent, codes].add(batch.is_running.astype(table.dtype))
    return table / jnp.maximum(table.sum(), 1)


@jax.jit
def decoder_accuracy(table: Array) -> Array:
    """The fraction of a `confusion` table that is correct under the best one-to-one relabelling.

    >>> float(decoder_accuracy(jnp.array([[0.0, 0.5], [0.25, 0.25]])))
    0.75
    """
    table = jnp.asarray(table, float)
    chex.assert_rank(
        table, 2, custom_message="table must be [states, codes]", exception_type=ValueError
    )
    states, codes = optax.assignment.hungarian_algorithm(-table)
    return table[states, codes].sum() / table.sum()
