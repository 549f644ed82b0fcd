"""Plans on the final model, tests it on fresh episodes, and decides the status."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp.core.status import Code, Status
from jaxrl_bmdp.pomdp.goodness_of_fit import FitTest
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.probability import einsum
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.solve.encoding import compose_policy
from jaxrl_bmdp.pomdp.solve.exploration import compute_bonuses, discount_rewards, plan_model
from jaxrl_bmdp.pomdp.solve.fitting import build_model, estimate_tables
from jaxrl_bmdp.pomdp.solve.selection import assess_model
from jaxrl_bmdp.pomdp.solve.state import Solution, SolveState

_FINAL_SWEEPS = 6


def _compute_start_value(model: Model, combine_actions: Callable[..., Array]) -> Array:
    """With `jnp.mean`, the uniform policy's value. With `jnp.max`, a bound on any policy's."""

    def back_up(values: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        return combine_actions(inputs[0] + einsum("ast,t->as", inputs[1], values), axis=0), None

    inputs = model.rewards, model.transitions
    values = jax.lax.scan(back_up, jnp.zeros_like(model.start), inputs, reverse=True)[0]
    return (model.start * values).sum()


@jit
def _review_model(
    state: SolveState,
    model: Model,
    value: Array,
    fit_test: FitTest,
    discount: ArrayLike,
    config: SolveConfig,
) -> tuple[Array, Status]:
    """The uncertainty and the status, given the policy's `value` in `model`."""
    fit = state.search.selected
    gain = value - _compute_start_value(discount_rewards(model, discount), jnp.mean)
    # After n visits, the next has a new outcome with a probability of about 1 / (1 + n).
    novelty = model.replace(rewards=compute_bonuses(fit, fit.visits, model.num_states) ** 2)
    uncertainty = _compute_start_value(discount_rewards(novelty, discount), jnp.max)
    uncertainty *= state.buffer.reward_range

    is_full = fit.state_count == model.num_states
    status = state.status.flag(fit_test.is_rejected & is_full, Code.TOO_FEW_STATES, -1)
    status = status.flag(fit_test.is_rejected, Code.CONTRADICTED, -1)
    status = status.flag(uncertainty > config.max_uncertainty * gain, Code.UNCERTAIN, -1)
    return uncertainty, status


def build_solution(
    state: SolveState, discount: ArrayLike, num_states: int, test_count: int, config: SolveConfig
) -> Solution:
    """The solution of a run whose last `test_count` episodes were not fitted."""
    model = build_model(estimate_tables(state.search.selected, config), num_states)
    fit_test = assess_model(model, state.buffer, jnp.int32(test_count), config)
    discounted = discount_rewards(model, discount)
    # A small model reuses the planner that the stages compiled.
    point_count = config.final_points if num_states > config.points // 2 else config.points
    plan = plan_model(discounted, point_count, _FINAL_SWEEPS)
    uncertainty, status = _review_model(state, model, plan.value, fit_test, discount, config)
    return Solution(
        episodes=state.episodes,
        status=status,
        policy=compose_policy(state.encoder, plan.graph),
        # A model's discount is static, so a traced one goes into the rewards.
        model=discounted if is_traced(discount) else model.replace(discount=discount),
        value=jnp.float32(plan.value),
        encoder=state.encoder,
        fit_test=fit_test,
        uncertainty=uncertainty,
        search=state.search,
        buffer=state.buffer,
    )
