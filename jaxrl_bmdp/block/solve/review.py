"""The end of a stage: assess the policy, and test the codes against the data."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import apply_if
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp.block.solve.bounds import assess_policy
from jaxrl_bmdp.block.solve.buffer import ReplayBuffer
from jaxrl_bmdp.block.solve.config import SolveConfig
from jaxrl_bmdp.block.solve.counts import ModelEstimate
from jaxrl_bmdp.block.solve.markov_test import measure_history_effect
from jaxrl_bmdp.block.solve.scheduling import Review, schedule_stage
from jaxrl_bmdp.block.solve.state import LearnedTables, Schedule, SolveState
from jaxrl_bmdp.core.status import Code, Status
from jaxrl_bmdp.representation.indexing import ABSENT

_UNCOVERED_SHARE = 0.05


def _update_examples(examples: Array, buffer: ReplayBuffer) -> Array:
    """Replaces the examples of every code that occurs in the buffer."""
    codes = buffer.episodes.codes
    rows = jnp.where(buffer.is_filled, jnp.arange(codes.size).reshape(codes.shape), ABSENT)
    slots = jnp.arange(len(codes))[:, None] % examples.shape[1]
    chosen = jnp.full(examples.shape[:2], ABSENT).at[codes, slots].max(rows)
    chosen = jnp.where(chosen == ABSENT, chosen.max(1, keepdims=True), chosen)
    found = buffer.observations[jnp.divmod(chosen, codes.shape[1])]
    return jnp.where(jnp.expand_dims(chosen == ABSENT, range(2, found.ndim)), examples, found)


def _find_crowded_layers(estimate: ModelEstimate, num_states: Array, is_exact: Array) -> Array:
    """`[H]` whether a layer needs more than `num_states` codes. A codebook may have a few more."""
    visits = estimate.layer_visits.sum(2)
    is_uncovered = jnp.arange(visits.shape[1]) < visits.shape[1] - num_states
    uncovered = jax.lax.cond(is_uncovered.any(), jnp.sort, lambda x: x, visits).sum(
        1, where=is_uncovered
    )
    return uncovered > _UNCOVERED_SHARE * visits.sum(1) * ~is_exact


def _check_capacity(state: SolveState, is_crowded: Array) -> Status:
    """The status after failures that more episodes cannot fix."""
    # Steps stay pending only if the tables could not grow.
    overflows = state.buffer.episodes.is_pending.any()
    status = state.status.flag(overflows & state.limits.can_grow, Code.UNBOUNDED_STATES, -1)
    status = status.flag(overflows, Code.TOO_FEW_STATES, -1)
    is_exceeded = state.tables.encoder.is_exact & is_crowded.any()
    return status.flag(is_exceeded, Code.TOO_FEW_STATES, is_crowded.argmax())


def _is_sampled(state: SolveState, estimate: ModelEstimate, config: SolveConfig) -> Array:
    visits = estimate.layer_visits
    fewest_visits = visits.min(where=visits.any(2, keepdims=True), initial=jnp.inf)
    episodes = state.episodes + state.schedule.prior_episodes
    return (episodes >= config.min_episodes) | (fewest_visits >= config.min_visits)


@jit(static_argnames=("config", "batch_size"))
def review_stage(
    state: SolveState,
    discount: ArrayLike,
    is_offline: ArrayLike,
    config: SolveConfig,
    batch_size: int,
) -> tuple[LearnedTables, Schedule, Status]:
    """Returns the tables with a new assessment, the next schedule, and the status.

    Args:
        is_offline: Whether the episodes were logged, so that no more can follow.
    """
    tables, buffer, limits = state.tables, state.buffer, state.limits
    counts, encoder = tables.counts, tables.encoder
    is_layered = counts.compute_layer_evidence() > config.layer_evidence
    estimate = counts.estimate_model(is_layered | ~limits.can_share_layers, discount)
    is_crowded = _find_crowded_layers(estimate, limits.num_states, encoder.is_exact)
    status = _check_capacity(state, is_crowded)
    is_last = ~status.ok | (state.episodes + batch_size > limits.episodes) | is_offline

    # While untried actions are within easy reach, no bound can be tight.
    is_explored = estimate.compute_frontier() < config.max_frontier
    is_sampled = _is_sampled(state, estimate, config)
    key = derive_keys(state.key, state.episodes, (4,))[3]
    assessment = apply_if(
        is_explored | is_last,
        lambda previous: assess_policy(key, counts, estimate, config, previous),
        tables.assessment,
    )
    regret, gain = assessment.bounds.regret, assessment.gain

    # Only random outcomes, or a reward that was never found, leave room for unseen distinctions.
    may_hide_states = (assessment.hindsight_gain > config.tolerance * gain) | ~assessment.has_reward
    history_effect, history_layer = apply_if(
        may_hide_states & (is_last | (is_explored & is_sampled)),
        lambda _: measure_history_effect(buffer, estimate.model, assessment.values, discount),
        (jnp.float32(0), jnp.int32(0)),
    )
    is_stalled = ~encoder.is_exact & may_hide_states & (encoder.code_count == 1)
    has_history = history_effect > config.max_history_effect * gain
    diagnosis = (
        status.flag(is_stalled, Code.STALLED, 0)
        .flag(is_crowded.any(), Code.TOO_FEW_STATES, is_crowded.argmax())
        .flag(has_history, Code.NOT_MARKOV, history_layer)
    )
    is_contradicted = state.schedule.return_excess < -config.max_regret * gain
    outcome = diagnosis.flag(is_contradicted, Code.CONTRADICTED, -1)
    # A code that merges two states can look deterministic until the policy's path is repeated.
    is_tested = (
        encoder.is_exact | is_offline | (assessment.test_episodes >= config.min_test_episodes)
    )
    outcome = outcome.flag(~(regret <= config.max_regret * gain) | ~is_tested, Code.UNCERTAIN, -1)

    review = Review(
        is_last=is_last,
        is_explored=is_explored,
        is_sampled=is_sampled,
        is_tested=is_tested,
        is_converged=is_explored & (regret <= limits.tolerance * gain),
        is_ok=outcome.ok,
        is_misspecified=~diagnosis.ok,
        may_hide_states=may_hide_states,
    )
    schedule = schedule_stage(state, review, config, batch_size)
    examples = _update_examples(tables.examples, buffer)
    tables = LearnedTables(encoder, counts, estimate.is_layered, examples, assessment)
    return tables, schedule, optax.tree.where(schedule.is_finished, outcome, status)
