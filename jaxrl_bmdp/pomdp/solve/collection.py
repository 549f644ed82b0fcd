"""Plays batches of episodes into the buffer."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.rollout import (
    init_policy_memory,
    play_episodes,
    record_step,
    stack_steps,
    start_episodes,
)
from jaxrl_bmdp.core.status import Code
from jaxrl_bmdp.pomdp.solve.buffer import BATCH_SIZE
from jaxrl_bmdp.pomdp.solve.encoding import compose_policy, encode_observations
from jaxrl_bmdp.pomdp.solve.exploration import ExplorationPolicy, Mode
from jaxrl_bmdp.pomdp.solve.state import SolveState


@jit
def collect_episodes(
    state: SolveState, env: Environment, policy: ExplorationPolicy, episode_limit: Array
) -> SolveState:
    """Plays batches until the run has `episode_limit` episodes, and flags bad data from `env`."""
    composed, stage_size = compose_policy(state.encoder, policy), episode_limit - state.episodes
    symbol_count = state.search.selected.counts.emissions.shape[-1]

    def add_batch(state: SolveState) -> SolveState:
        first = start_episodes(derive_keys(state.key, state.buffer.count), env, BATCH_SIZE)
        memory = init_policy_memory(policy, first).replace(mode=policy.modes)
        last, steps = play_episodes(env, composed, first, record_step, memory=memory)
        batch = stack_steps(steps, last)
        status = state.status.flag_not_finite(-1, batch.observations, batch.rewards)
        symbols = encode_observations(state.encoder, batch.observations)
        is_valid = (symbols >= 0) & (symbols < symbol_count)
        is_measured = policy.is_test & (policy.modes == Mode.PLAN.value)
        is_replay = policy.is_test & (policy.modes == Mode.REPLAY.value)
        is_uniform = policy.modes == Mode.UNIFORM.value
        return state.replace(
            episodes=state.episodes + BATCH_SIZE,
            status=status.flag(~is_valid.all(), Code.OUT_OF_RANGE, -1),
            buffer=state.buffer.append(batch, symbols),
            mean_return=state.mean_return + batch.rewards.sum() / stage_size,
            returns=state.returns.add_returns(last.total, is_measured),
            replay_returns=state.replay_returns.add_returns(last.total, is_replay),
            uniform_returns=state.uniform_returns.add_returns(last.total, is_uniform),
        )

    state = state.replace(mean_return=jnp.float32(0))
    return jax.lax.while_loop(lambda state: state.episodes < episode_limit, add_batch, state)
