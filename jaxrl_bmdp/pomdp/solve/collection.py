"""Plays batches of episodes into the buffer."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.rollout import rollout
from jaxrl_bmdp.core.status import Code
from jaxrl_bmdp.pomdp.solve.encoding import compose_policy, encode_observations
from jaxrl_bmdp.pomdp.solve.exploration import ExplorationPolicy
from jaxrl_bmdp.pomdp.solve.state import SolveState

BATCH_SIZE = 32


@jit
def collect_episodes(
    key: Array, state: SolveState, env: Environment, policy: ExplorationPolicy, batch_count: Array
) -> SolveState:
    """Plays `batch_count` batches, and flags bad data from `env`."""

    def add_batch(index: Array, state: SolveState) -> SolveState:
        composed = compose_policy(state.encoder, policy)
        batch = rollout(derive_keys(key, index), env, composed, episodes=BATCH_SIZE)
        status = state.status.flag_not_finite(-1, batch.observations, batch.rewards)
        symbols = encode_observations(state.encoder, batch.observations)
        is_valid = (symbols >= 0) & (symbols < policy.model.num_observations)
        return state.replace(
            episodes=state.episodes + BATCH_SIZE,
            status=status.flag(~is_valid.all(), Code.OUT_OF_RANGE, -1),
            buffer=state.buffer.append(batch, symbols),
            mean_return=state.mean_return + batch.rewards.sum(1).mean() / batch_count,
        )

    return jax.lax.fori_loop(0, batch_count, add_batch, state.replace(mean_return=jnp.float32(0)))
