"""The end of a stage: assess the policy, and test the codes against the data."""

from functools import partial

import numpy as np
from jax import Array

from jaxrl_bmdp._utils.control_flow import apply_if, get_namespace, to_host
from jaxrl_bmdp._utils.trees import cast_like
from jaxrl_bmdp.block.solve import history_test
from jaxrl_bmdp.block.solve.assessment import Bootstrap, assess_policy, run_bootstrap
from jaxrl_bmdp.block.solve.buffer import update_examples
from jaxrl_bmdp.block.solve.estimation import (
    ModelEstimate,
    compute_layer_evidence,
    estimate_model,
    pool_layers,
)
from jaxrl_bmdp.block.solve.scheduling import schedule_stage
from jaxrl_bmdp.block.solve.settings import SolveSettings
from jaxrl_bmdp.block.solve.stage import plan_exploration
from jaxrl_bmdp.block.solve.state import SolveState
from jaxrl_bmdp.core.status import Code, Status

_UNCOVERED_SHARE = 0.05


def _check_num_states(status: Status, visits: Array, num_states: int, share: Array) -> Status:
    """Flags a layer whose `num_states` most visited codes leave over `share` of its visits."""
    totals = get_namespace(visits).sort(visits.sum(2))
    exceeds = totals[:, : max(totals.shape[1] - num_states, 0)].sum(1) > share * totals.sum(1)
    return status.flag(exceeds.any(), Code.TOO_FEW_STATES, exceeds.argmax())


def _test_continuity(state: SolveState, status: Status) -> Status:
    sizes = state.tables.sizes
    is_continuous = history_test.has_continuous_states(state.buffer, sizes.codes, sizes.num_actions)
    return status.flag(is_continuous, Code.CONTINUOUS_STATES, -1)


def _test_history(
    state: SolveState, bootstrap: Bootstrap, weights: Array, max_effect: float, status: Status
) -> Status:
    inputs = (state.buffer.episodes, bootstrap.policy, weights, bootstrap.reward_range)
    effect, layer = to_host(history_test.measure_history_effect(*inputs))
    return status.flag(effect > max_effect * state.assessment.gain, Code.NOT_MARKOV, layer)


def review_stage(settings: SolveSettings, state: SolveState, weights: Array) -> SolveState:
    """Plans and assesses a policy, unless most actions are untried, and schedules the next stage.

    Args:
        weights: `[H]` the weight of each layer's reward in the return.
    """
    config, tables, counts = settings.config, state.tables, state.tables.counts
    pooled = pool_layers(counts)
    evidence = to_host(compute_layer_evidence(counts, pooled))
    is_layered = (evidence > config.layer_evidence) | (not settings.share_layers)
    estimate: ModelEstimate = estimate_model(counts, pooled, is_layered, weights)
    visits, is_exact = to_host((estimate.layer_visits, tables.encoder.is_exact))

    diagnosis = state.status
    if settings.num_states is not None:  # A codebook may have a few more codes.
        share = _UNCOVERED_SHARE * ~is_exact
        diagnosis = _check_num_states(diagnosis, visits, settings.num_states, share)
    xp = get_namespace(state)
    is_last = state.schedule.is_last | ~state.status.ok | (is_exact & ~diagnosis.ok)
    is_explored = (
        to_host(plan_exploration(settings, state, estimate).frontier) < config.max_frontier
    )
    fewest_visits = xp.where(visits.any(2, keepdims=True), visits, np.inf).min()
    is_sampled = (fewest_visits >= config.min_visits) | (
        state.episodes + state.schedule.prior_episodes >= config.min_episodes
    )

    def assess(carry: tuple[SolveState, Status]) -> tuple[SolveState, Status]:
        state, diagnosis = carry
        concentration = pooled.estimate_concentration()
        bootstrap = run_bootstrap(state.episodes, estimate, concentration, config.bootstrap_samples)
        assessment = cast_like(assess_policy(bootstrap, counts, config), state.assessment)
        state = state.replace(tables=tables.replace(plans=bootstrap.plans), assessment=assessment)
        may_hide_states, code_count = assessment.may_hide_states, tables.encoder.code_count
        is_clustered = ~is_exact & may_hide_states
        diagnosis = diagnosis.flag(is_clustered & (code_count == 1), Code.STALLED, 0)
        test = partial(_test_history, state, bootstrap, weights, config.max_history_effect)
        return state, apply_if(may_hide_states & (is_last | is_sampled), test, diagnosis)

    spec = tables.sizes.spec
    if spec.dtype.kind == "f" and spec.size <= history_test.MAX_CONTINUOUS_ENTRIES:
        is_due = ~is_exact & (is_last | is_sampled)
        diagnosis = apply_if(is_due, partial(_test_continuity, state), diagnosis)
        is_last |= diagnosis.code == Code.CONTINUOUS_STATES
    diagnosis = diagnosis.flag(state.schedule.is_codebook_full, Code.TOO_FEW_STATES, -1)
    state, diagnosis = apply_if(is_explored | is_last, assess, (state, diagnosis))
    examples = update_examples(tables.examples, state.buffer)
    return state.replace(
        tables=state.tables.replace(is_layered=is_layered, examples=examples),
        schedule=schedule_stage(settings, state, diagnosis, is_last, is_explored, is_sampled),
    )
