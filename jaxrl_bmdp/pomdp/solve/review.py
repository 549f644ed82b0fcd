"""Compares the final model with the last stage's episodes, and decides the status."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import is_traced, to_host
from jaxrl_bmdp.core.status import Code
from jaxrl_bmdp.pomdp.measurement import compare_returns, compute_observed_value, predict_returns
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.solve.encoding import compose_policy
from jaxrl_bmdp.pomdp.solve.exploration import (
    compute_bonuses,
    discount_rewards,
    measure_rewards,
    plan_final_policy,
)
from jaxrl_bmdp.pomdp.solve.fitting import Fit, build_model, estimate_tables
from jaxrl_bmdp.pomdp.solve.selection import assess_latest_episodes
from jaxrl_bmdp.pomdp.solve.state import Solution, SolveState


@jit(static_argnums=2)
def _compute_novelty(fit: Fit, span: Array, num_states: int) -> Array:
    """After n visits, the next has a new outcome with a probability of about 1 / (1 + n)."""
    return span * compute_bonuses(fit, fit.visits, num_states) ** 2


def build_solution(
    state: SolveState, discount: ArrayLike, num_states: int, test_count: int, config: SolveConfig
) -> Solution:
    """The solution of a run whose last `test_count` episodes were not fitted."""
    fit, buffer, count = state.search.selected, state.buffer, np.int32(test_count)
    model = build_model(estimate_tables(fit, config), num_states, buffer.can_end)
    plan, scale = (
        plan_final_policy(model, discount),
        measure_rewards(buffer, count, model.num_actions, config),
    )
    # The fit test clips the rewards as they were clipped for fitting.
    fitted = buffer.replace(count=to_host(buffer.count) - count)
    floor = measure_rewards(fitted, np.int32(0), model.num_actions, config).floor
    data, max_lag = buffer.select_all(scale.replace(floor=floor)), np.int32(model.horizon)
    fit_test = to_host(assess_latest_episodes(model, data, count, max_lag, config))

    novelty = _compute_novelty(fit, scale.span, model.num_states)
    uncertainty = compute_observed_value(model, novelty, discount, "max")
    prediction = predict_returns(model, discount, plan.value.astype(np.float32), uncertainty, scale)
    comparison, is_worse = compare_returns(
        state.returns, state.uniform_returns, prediction, config.fit_test.tolerance
    )
    is_wrong = fit_test.is_rejected | comparison.is_contradicted
    is_full = to_host(fit.state_count) == num_states
    # A reward that was found too late to be modeled still shows in the replayed episodes.
    replay_value = state.replay_returns.mean - state.replay_returns.standard_error
    is_uncertain = uncertainty > config.max_uncertainty * prediction.gain
    is_uncertain |= (
        replay_value > comparison.bounds.upper + config.fit_test.tolerance * prediction.gain
    )
    status = state.status.flag(is_wrong & is_full, Code.TOO_FEW_STATES, -1)
    status = status.flag(is_wrong, Code.CONTRADICTED, -1)
    status = status.flag(is_uncertain | ~comparison.is_confirmed, Code.UNCERTAIN, -1)

    graph = plan.graph.replace(uniform_actions=is_worse * np.int32(model.num_actions))
    # A model's discount is static, so a traced one goes into the rewards.
    is_static = not is_traced(discount)
    solution = Solution(
        episodes=state.episodes,
        status=status,
        policy=compose_policy(state.encoder, graph),
        model=model.replace(discount=discount) if is_static else discount_rewards(model, discount),
        value=prediction.value,
        encoder=state.encoder,
        fit_test=fit_test,
        uncertainty=uncertainty,
        search=state.search,
        buffer=buffer,
        value_bounds=comparison.bounds,
    )
    return jax.tree.map(jnp.asarray, solution)
