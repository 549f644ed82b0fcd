"""Decides what the next stage does, and whether a test of the policy ends the run.

All of it is scalar logic, which a plain call computes with NumPy.
"""

import jax
import numpy as np
from jax import Array

from jaxrl_bmdp._utils.control_flow import get_namespace, to_host
from jaxrl_bmdp._utils.trees import cast_like
from jaxrl_bmdp.block.solve.settings import MAX_BATCH_SIZE, SolveSettings
from jaxrl_bmdp.block.solve.state import Schedule, SolveState
from jaxrl_bmdp.core.measurement import ValueBounds, compare_prediction
from jaxrl_bmdp.core.status import Code, Status

_MAX_ATTEMPTS = 4  # Of training the network, and of testing a policy, before a run gives up.


def _count_test_episodes(settings: SolveSettings, state: SolveState) -> Array:
    """The episodes that would confirm a correct prediction. Each failed test doubles them."""
    xp, prediction = get_namespace(state), state.assessment.prediction
    ratio = prediction.deviation / prediction.gain
    # The first term allows for sampling error, and the second for a return that is not sampled.
    count = ((2 * ratio + 0.8) / settings.config.max_regret) ** 2 * 2**state.schedule.test_count
    return xp.int32(xp.clip(xp.nan_to_num(count), MAX_BATCH_SIZE, settings.episode_limit))


def schedule_stage(
    settings: SolveSettings,
    state: SolveState,
    diagnosis: Status,
    is_last: Array,
    is_explored: Array,
    is_sampled: Array,
) -> Schedule:
    """The schedule after a stage that learned.

    A run with a codebook is tested only after a stage with a fit, which could have found missing
    codes. If states may be hidden, it also tries the network first.

    Args:
        diagnosis: What the data show to be wrong with the codes.
        is_last: Whether no more episodes can be learned from.
        is_explored: Whether no untried action is reachable with probability `max_frontier`.
        is_sampled: Whether rare outcomes have had their `min_visits` or `min_episodes`.
    """
    config, schedule, assessment = settings.config, state.schedule, state.assessment
    xp, episodes, limit = get_namespace(state), state.episodes, settings.episode_limit
    encoder, batch_size = state.tables.encoder, settings.get_batch_size(state.tables.sizes.codes)
    is_exact, has_fit = to_host(encoder.is_exact), schedule.code_gain >= 0
    is_discovering = (schedule.code_gain > 0) | (encoder.code_count == 1)
    last_discovery = xp.where(is_discovering, episodes, schedule.last_discovery)
    # Without a reward, misread observations can make new codes look explored at once.
    is_premature = ~is_exact & (assessment.reward_span == 0) & (episodes < 2 * last_discovery)
    is_bounded = assessment.regret <= config.max_regret * assessment.gain
    outcome = diagnosis.flag(is_premature | ~is_bounded, Code.UNCERTAIN, -1)
    tolerance = config.tolerance if settings.episodes is None else config.budget_tolerance
    is_converged = is_explored & (assessment.regret <= tolerance * assessment.gain)

    can_train = ~is_exact & settings.gradients
    may_improve = can_train & assessment.may_hide_states
    is_untrained = may_improve & (schedule.training_count == 0)
    is_exhausted = ~may_improve | (schedule.training_count >= _MAX_ATTEMPTS)
    succeeds = is_converged & outcome.ok & ~is_untrained
    fails = ~diagnosis.ok & is_exhausted & (schedule.code_gain <= 0)
    is_settled = is_exact | has_fit | (episodes < schedule.first_fit)
    can_end = is_explored & is_sampled & is_settled & ~schedule.is_testing
    is_testing = is_last | (can_end & (succeeds | fails))

    test_size = _count_test_episodes(settings, state)
    learning_limit = limit - xp.maximum(xp.minimum(test_size, limit // 5), batch_size)
    growth = config.stage_growth / xp.float32(1 + (schedule.code_gain > 0))
    size = xp.clip(
        xp.int32(growth * xp.float32(episodes)), 2 * batch_size, state.buffer.capacity // 2
    )
    target = xp.minimum(episodes + size, learning_limit)
    # No stage passes over `min_episodes`.
    min_episodes = config.min_episodes - schedule.prior_episodes
    target = xp.where(
        episodes < min_episodes, xp.minimum(target, min_episodes + batch_size - 1), target
    )
    next_is_last = target + batch_size > learning_limit
    next_is_sampled = is_sampled | (target >= min_episodes)
    next_may_end = next_is_last | (next_is_sampled & (is_converged | ~diagnosis.ok))
    test_target = episodes + xp.where(outcome.ok, test_size + batch_size - 1, MAX_BATCH_SIZE)
    test_target = xp.where(schedule.is_last, limit, xp.minimum(test_target, limit))

    # Fits back off exponentially from the latest one that gained a code.
    next_fit = xp.where(has_fit, 2 * episodes - last_discovery, schedule.next_fit)
    needs_training = is_explored & assessment.may_hide_states & ~succeeds
    planned_fraction = xp.where(is_converged, 0.01, (1 + is_sampled) / 4)
    updated = schedule.replace(
        target=xp.where(is_testing, test_target, target),
        next_fit=xp.where(next_may_end, episodes, next_fit),
        last_discovery=last_discovery,
        next_training=xp.where(is_untrained & is_sampled, episodes, schedule.next_training),
        needs_training=can_train & (needs_training | (not encoder.uses_inputs)),
        is_confirming=next_may_end & is_explored & outcome.ok,
        planned_fraction=is_explored * planned_fraction,
        is_last=xp.where(is_testing, is_last, next_is_last),
        is_testing=is_testing,
        outcome=outcome,
    )
    return cast_like(updated, schedule)


def conclude_test(settings: SolveSettings, state: SolveState) -> SolveState:
    """Bounds the policy's value by the stage's returns, and ends the run unless it can improve."""
    xp, schedule, prediction = get_namespace(state), state.schedule, state.assessment.prediction
    returns, uniform = state.returns, state.uniform_returns
    is_misspecified = schedule.outcome.is_misspecified
    # A wrong model cannot show that the policy avoids a penalty, so the bounds allow for one.
    scale = xp.maximum(prediction.gain, is_misspecified * state.assessment.reward_span)
    prediction = prediction.replace(gain=scale)
    comparison = compare_prediction(returns, prediction, settings.config.max_regret)
    status = jax.tree.map(
        lambda *pair: xp.where(is_misspecified, *pair), schedule.outcome, state.status
    )
    status = status.flag(comparison.is_contradicted, Code.CONTRADICTED, -1)
    status = status.flag(~(schedule.outcome.ok & comparison.is_confirmed), Code.UNCERTAIN, -1)

    remaining = settings.episode_limit - state.episodes
    is_finished = status.ok | schedule.is_last | ~schedule.outcome.ok
    is_finished |= (schedule.test_count + 1 >= _MAX_ATTEMPTS) | (remaining < 2 * MAX_BATCH_SIZE)
    acts_uniformly = is_finished & ~status.ok & (returns.mean < uniform.mean)
    measured = (comparison.bounds.lower, comparison.bounds.upper)
    lower, upper = xp.where(
        acts_uniformly, xp.stack(uniform.bound_mean(prediction.gain)), xp.stack(measured)
    )
    optimum = xp.where(is_misspecified, np.inf, xp.maximum(comparison.bounds.optimum, upper))
    updated = schedule.replace(
        test_count=schedule.test_count + 1,
        # The counts of a warm start may be those of another environment.
        prior_episodes=schedule.prior_episodes * ~comparison.is_contradicted,
        needs_reset=comparison.is_contradicted & (schedule.prior_episodes > 0),
        acts_uniformly=acts_uniformly,
        is_finished=is_finished,
    )
    return state.replace(
        status=jax.tree.map(lambda *pair: xp.where(is_finished, *pair), status, state.status),
        bounds=cast_like(ValueBounds(lower, upper, optimum, optimum - lower, True), state.bounds),
        schedule=cast_like(updated, schedule),
    )
