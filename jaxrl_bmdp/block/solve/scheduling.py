"""Decides whether the run is over, and what its next stage does."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp.block.solve.config import SolveConfig
from jaxrl_bmdp.block.solve.state import Schedule, SolveState

_MIN_STAGE_BATCHES = 2
_TRAININGS_BEFORE_FAILURE = 4


class Review(struct.PyTreeNode):
    """What the data show at the end of a stage.

    Attributes:
        is_last: Whether no more episodes can follow.
        is_explored: Whether no untried action is within easy reach.
        is_sampled: Whether rare outcomes have had their `min_visits` or `min_episodes`.
        is_tested: Whether the policy has had its `min_test_episodes`, or needs none.
        is_converged: Whether the regret bound is within the tolerance.
        is_ok: Whether the status would be ok if the run ended now.
        is_misspecified: Whether the data contradict the codes.
        may_hide_states: Whether a finer representation could give a better policy.
    """

    is_last: Array
    is_explored: Array
    is_sampled: Array
    is_tested: Array
    is_converged: Array
    is_ok: Array
    is_misspecified: Array
    may_hide_states: Array


def _choose_target(state: SolveState, config: SolveConfig, batch_size: int) -> Array:
    """The episode count at which the next stage ends. No stage passes over `min_episodes`."""
    episodes, schedule = state.episodes, state.schedule
    growth = jnp.where(schedule.code_gain > 0, config.stage_growth / 2, config.stage_growth)
    shortest, longest = _MIN_STAGE_BATCHES * batch_size, state.buffer.capacity // 2
    target = episodes + jnp.maximum(
        jnp.clip(jnp.int32(growth * episodes), shortest, longest), batch_size
    )
    min_episodes = config.min_episodes - schedule.prior_episodes
    target = jnp.where(
        episodes < min_episodes, jnp.minimum(target, min_episodes + batch_size - 1), target
    )
    return jnp.minimum(target, state.limits.episodes)


def schedule_stage(
    state: SolveState, review: Review, config: SolveConfig, batch_size: int
) -> Schedule:
    """The schedule after `review`.

    A run with a codebook ends only in a stage with a fit, which could have found missing codes. If
    states may be hidden, it also tries the network first.
    """
    schedule, episodes, encoder = state.schedule, state.episodes, state.tables.encoder
    can_train = ~encoder.is_exact & state.limits.can_train
    may_improve = can_train & review.may_hide_states
    is_untrained = may_improve & (schedule.training_count == 0)
    is_exhausted = ~may_improve | (schedule.training_count >= _TRAININGS_BEFORE_FAILURE)
    succeeds = review.is_converged & review.is_ok & ~is_untrained
    fails = review.is_misspecified & is_exhausted & (schedule.code_gain <= 0)
    has_fit = schedule.code_gain >= 0
    is_settled = encoder.is_exact | has_fit | (episodes < schedule.first_fit)
    can_end = review.is_explored & review.is_sampled & is_settled

    target = _choose_target(state, config, batch_size)
    next_is_last = target + batch_size > state.limits.episodes
    next_is_sampled = review.is_sampled | (target + schedule.prior_episodes >= config.min_episodes)
    next_may_end = next_is_last | (next_is_sampled & (review.is_converged | review.is_misspecified))
    is_discovering = (schedule.code_gain > 0) | (encoder.code_count == 1)
    last_discovery = jnp.where(is_discovering, episodes, schedule.last_discovery)
    # Fits back off exponentially from the latest one that gained a code.
    next_fit = 2 * episodes - last_discovery
    needs_training = review.is_explored & review.is_tested & review.may_hide_states & ~succeeds
    planned = jnp.where(review.is_converged, 1 / batch_size, (1 + review.is_sampled) / 4)
    planned = jnp.where(review.is_converged & ~review.is_tested, 1 / 2, planned)
    return schedule.replace(
        target=target,
        next_fit=jnp.where(next_may_end, episodes, jnp.where(has_fit, next_fit, schedule.next_fit)),
        last_discovery=last_discovery,
        next_training=jnp.where(is_untrained & review.is_sampled, episodes, schedule.next_training),
        needs_training=can_train & (needs_training | (not encoder.uses_inputs)),
        is_confirming=next_may_end & review.is_explored & review.is_ok,
        planned_fraction=jnp.float32(review.is_explored * planned),
        is_finished=review.is_last | (can_end & (succeeds | fails)),
    )
