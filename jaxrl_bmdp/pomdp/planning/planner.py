"""`plan`: checks its arguments, selects a planner, and runs it until it should stop."""

import contextlib
import functools
import math
import numbers
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import is_staging, is_traced
from jaxrl_bmdp._utils.progress import open_progress_bar
from jaxrl_bmdp.core.memory import check_memory
from jaxrl_bmdp.core.validation import check_size
from jaxrl_bmdp.pomdp.low_rank import LowRank
from jaxrl_bmdp.pomdp.model import Model, check_model, check_return_is_finite, get_effective_horizon
from jaxrl_bmdp.pomdp.planning import anytime, batched, finite_horizon, infinite_horizon
from jaxrl_bmdp.pomdp.planning.belief_tree import search_belief_tree
from jaxrl_bmdp.pomdp.planning.finite_horizon import LayeredVectors
from jaxrl_bmdp.pomdp.planning.fixed_point import NO_DEADLINE, Deadline, get_reward_unit
from jaxrl_bmdp.pomdp.planning.host_scan import scan_until
from jaxrl_bmdp.pomdp.planning.results import Iterate, Plan, StoppingRule
from jaxrl_bmdp.pomdp.precision import call_in_sufficient_precision, clip_rewards

MAX_HORIZON = 10_000
DEFAULT_TIMEOUT = 30.0
# If the first sweep times out, it is replaced by one with this many times fewer points.
_FALLBACK_DIVISOR = 32


def plan(
    model: Model | LowRank,
    *,
    timeout: float | None = None,
    tolerance: float | None = None,
    max_beliefs: int = 200_000,
    sweeps: int | None = None,
    points: int | None = None,
    progress: bool | None = None,
) -> Plan:
    """Plans for the discounted return, and bounds the optimum from both sides.

    With a finite horizon the plan is exact where the reachable beliefs are few enough. With the
    infinite horizon both bounds are tightened until `tolerance` or `timeout`. Otherwise, and under
    `jit` or `vmap`, it runs a fixed number of point-based sweeps. Ctrl-C returns the best so far.

    Args:
        timeout: Seconds until the best plan so far is returned. By default 30 for the infinite
            horizon, and no limit on a fixed number of sweeps.
        tolerance: The gap between the bounds at which to stop. By default 0.01% of their magnitude.
        max_beliefs: The most beliefs that one step of an exact plan may lead to, before merging.
        sweeps: Selects a fixed number of sweeps, which is reproducible, for the infinite horizon.
            Where sweeps are used, the default is 100, or 3 for a finite horizon.
        points: The beliefs of one sweep, for each layer. By default 256; fewer for a large model.
        progress: Whether to show the bounds while planning. By default, in terminals and notebooks.

    >>> from jaxrl_bmdp.pomdp import tiger
    >>> result = plan(tiger(horizon=5))
    >>> round(float(result.value), 5), result.exact
    (3.60915, True)
    >>> result = plan(tiger().replace(horizon=None, discount=0.95))
    >>> round(float(result.value), 3), round(float(result.upper_bound), 2)
    (19.371, 19.37)
    """
    start_time = time.monotonic()
    model = _check_plannable(model.discretised() if isinstance(model, LowRank) else model)
    max_beliefs = check_size("max_beliefs", max_beliefs, 0)
    sweeps = None if sweeps is None else check_size("sweeps", sweeps)
    points = None if points is None else check_size("points", points)
    for name, limit in (("timeout", timeout), ("tolerance", tolerance)):
        _check_limit(name, limit, is_traced(model))
    if is_traced(model):
        return _plan_traced(model, sweeps, points)
    is_anytime = model.horizon is None and model.basis is None and not sweeps and not points
    if timeout is None:
        timeout = DEFAULT_TIMEOUT if is_anytime else math.inf
    rewards = np.asarray(model.rewards, np.float64)
    return_range = np.ptp(rewards) * get_effective_horizon(model)
    deadline = Deadline(start_time + timeout)
    rule = StoppingRule(deadline, tolerance, get_reward_unit(rewards), return_range)
    is_searchable = model.horizon is not None and model.basis is None
    if is_searchable and (optimal := search_belief_tree(model, max_beliefs, deadline)):
        return Plan(*optimal, exact=True, upper_bound=optimal[1])
    if is_anytime:
        return _run_iterations(anytime.generate_iterates(model, rule), rule, progress)

    def run_sweeps(model: Model) -> Plan:
        # A concrete model may still be a constant inside the caller's `jit`.
        if is_staging():
            return _plan_traced(model, sweeps, points)
        return _run_iterations(
            _generate_sweep_iterates(model, sweeps, points, deadline), rule, progress
        )

    return call_in_sufficient_precision(run_sweeps, model)


def _check_plannable(model: Any) -> Model:
    check_model(model)
    check_return_is_finite(model.horizon, model.discount)
    if model.horizon is None and not model.is_stationary:
        raise ValueError("model changes with the step, so it needs a horizon")
    if model.horizon is not None and check_size("horizon", model.horizon) > MAX_HORIZON:
        raise ValueError(f"horizon is {model.horizon:,}, but plan takes at most {MAX_HORIZON:,}")
    return model


def _check_limit(name: str, limit: Any, is_model_traced: bool) -> None:
    if limit is None:
        return
    if is_model_traced:
        raise ValueError(f"{name} cannot be used under jit or vmap; pass sweeps instead")
    if not isinstance(limit, numbers.Real) or isinstance(limit, bool):
        raise TypeError(f"{name} must be a number, but is {limit!r}")
    if not float(limit) >= 0:
        raise ValueError(f"{name} must be at least 0, but is {limit}")


def _run_iterations(iterates: Iterator[Iterate], rule: StoppingRule, progress: bool | None) -> Plan:
    """Consumes `iterates` until they end, `rule` stops them, or the user interrupts them."""
    latest = next(iterates)
    with (
        contextlib.suppress(TimeoutError, KeyboardInterrupt),
        open_progress_bar("plan", 0, None, progress) as report_progress,
    ):
        while not rule.should_stop(float(latest.value), float(latest.upper_bound)):
            if (iterate := next(iterates, None)) is None:
                break
            latest = iterate
            report_progress(f"{float(latest.value):.6g} to {float(latest.upper_bound):.6g}")
    return Plan(latest.make_policy(), latest.value, exact=False, upper_bound=latest.upper_bound)


def _get_sweep_planner(model: Model) -> ModuleType:
    return infinite_horizon if model.horizon is None else finite_horizon


@jit(static_argnums=1)
@jax.default_matmul_precision("highest")
def _init_sweeps(model: Model, points: int | None) -> tuple[Any, Any]:
    """The first state of the sweeps, and the upper bound."""
    model, planner = clip_rewards(model), _get_sweep_planner(model)
    points = points or batched.get_default_point_count(model)
    width = model.num_actions * batched.count_symbols(model) * max(model.num_states, points)
    word_count = 3 * points * (width + (model.horizon or 1) * model.num_states)
    check_memory(word_count, "lower points", model)
    # Observing a Gaussian's index is at least as informative as observing its sample.
    q_values = planner.compute_informed_bound(model.replace(basis=None))
    return planner.init_vectors(model, points), batched.compute_start_value(model, q_values)


@jit
@jax.default_matmul_precision("highest")
def _run_sweeps(model: Model, state: Any, remaining_sweeps: Any) -> Any:
    """One iteration, of at most `remaining_sweeps` sweeps."""
    planner = _get_sweep_planner(model)
    sweep_count = jnp.minimum(remaining_sweeps, planner.SWEEPS_PER_ITERATION)
    return planner.improve_vectors(clip_rewards(model), state, sweep_count)


def _list_remaining_sweeps(model: Model, sweeps: int | None) -> np.ndarray:
    planner = _get_sweep_planner(model)
    return np.arange(sweeps or planner.DEFAULT_SWEEPS, 0, -planner.SWEEPS_PER_ITERATION)


def _run_sweep_until(deadline: Deadline, model: Model, best: LayeredVectors) -> LayeredVectors:
    """One finite-horizon sweep, whose time grows with the horizon, so it is interruptible."""
    try:
        scan = functools.partial(scan_until, deadline)
        candidate = finite_horizon.sweep_layers(clip_rewards(model), best, scan)
    except TimeoutError:
        if best.value > -math.inf:
            raise
        point_count = max(best.vectors.shape[1] // _FALLBACK_DIVISOR, 1)
        return _run_sweeps(model, finite_horizon.init_vectors(model, point_count), 1)
    return candidate if candidate.value > best.value else best


def _generate_sweep_iterates(
    model: Model, sweeps: int | None, points: int | None, deadline: Deadline
) -> Iterator[Iterate]:
    state, upper_bound = _init_sweeps(model, points)
    for remaining_sweeps in _list_remaining_sweeps(model, sweeps):
        if model.horizon is not None and deadline != NO_DEADLINE:
            state = _run_sweep_until(deadline, model, state)
        else:
            state = jax.block_until_ready(_run_sweeps(model, state, remaining_sweeps))
        make_policy = functools.partial(state.get_policy, model)
        yield Iterate(state.value, jnp.maximum(state.value, upper_bound), make_policy)


@jit(static_argnums=(1, 2))
def _plan_traced(model: Model, sweeps: int | None, points: int | None) -> Plan:
    state, upper_bound = _init_sweeps(model, points)
    state, _ = jax.lax.scan(
        lambda state, remaining_sweeps: (_run_sweeps(model, state, remaining_sweeps), None),
        state,
        _list_remaining_sweeps(model, sweeps),
    )
    upper_bound = jnp.maximum(state.value, upper_bound)
    return Plan(state.get_policy(model), state.value, exact=False, upper_bound=upper_bound)
