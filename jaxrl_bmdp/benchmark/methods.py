"""The named methods: this library's learners, the true-state line, and PPO."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp.benchmark.ppo import run_ppo
from jaxrl_bmdp.block.baselines.briee import briee
from jaxrl_bmdp.block.baselines.homer import homer
from jaxrl_bmdp.block.baselines.lsvi import lsvi_ucb
from jaxrl_bmdp.block.musik import musik
from jaxrl_bmdp.block.musik_comp import musik_comp
from jaxrl_bmdp.block.psdp import psdp
from jaxrl_bmdp.block.solve import solve
from jaxrl_bmdp.core.protocols import Environment, Policy
from jaxrl_bmdp.envs import BlockMDP

type Outcome = tuple[Policy, ArrayLike]


class Method(NamedTuple):
    """A learner, and the budgets with which to try it.

    Attributes:
        run: Maps a key, an environment and a budget to a policy and the episodes that it took.
        budgets: Increasing budgets, in a unit of the method's own.
        tabular: Whether a `BlockMDP` shows the method its true states.
        min_budget: The search goes down to this if the first of `budgets` suffices. By default it
            stays within `budgets`.
    """

    run: Callable[[Array, Any, int], Outcome]
    budgets: Sequence[int]
    tabular: bool = False
    min_budget: int | None = None


def _get_num_states(env: Environment) -> int:
    if not isinstance(env, BlockMDP):
        raise ValueError(
            f"this method needs the num_states of a BlockMDP, not a {type(env).__name__}"
        )
    return env.num_states


def _run_solve(key: Array, env: Environment, budget: int) -> Outcome:
    """The budget is all episodes. Under `vmap`, tables cannot grow, and need `num_states`."""
    num_states = _get_num_states(env) if is_traced(key) else None
    solution = solve(key, env, episodes=budget, num_states=num_states)
    return solution.policy, solution.episodes


def _run_with_psdp(
    explore: Callable[..., Any], key: Array, env: Environment, budget: int, **options: Any
) -> Outcome:
    """The budget is the samples of each data set, in both stages."""
    cover_key, key = jax.random.split(key)
    options |= {"num_states": _get_num_states(env), "samples": budget}
    explored = explore(cover_key, env, **options)
    planned = psdp(key, env, explored.cover, **options)
    return planned.policy, explored.episodes + planned.episodes


def _run_by_layer(
    learn: Callable[..., Any], key: Array, env: Environment, budget: int, **options: Any
) -> Outcome:
    """The budget is the episodes for each layer."""
    episodes = budget * env.horizon
    result = learn(key, env, num_states=_get_num_states(env), episodes=episodes, **options)
    return result.policy, result.episodes


def _double(first: int, count: int = 8) -> list[int]:
    return [first * 2**exponent for exponent in range(count)]


METHODS = {
    "solve": Method(_run_solve, _double(512), min_budget=32),
    "true-states": Method(_run_solve, _double(512), tabular=True, min_budget=32),
    "ppo": Method(run_ppo, _double(2048, 10), min_budget=64),
    "musik": Method(partial(_run_with_psdp, musik), _double(200)),
    "musik_comp": Method(partial(_run_with_psdp, musik_comp), _double(100)),
    "homer": Method(partial(_run_with_psdp, homer), _double(100)),
    "homer-trained": Method(partial(_run_with_psdp, homer, proposals=False), _double(500)),
    "briee": Method(partial(_run_by_layer, briee), _double(200)),
    "briee-trained": Method(partial(_run_by_layer, briee, proposals=False), _double(400)),
    "lsvi_ucb": Method(partial(_run_by_layer, lsvi_ucb), _double(200), tabular=True),
    "uniform": Method(partial(_run_by_layer, lsvi_ucb, uniform=True), [25_600], tabular=True),
}
"""The built-in methods, by name. A `-trained` one learns its decoder by its own objective alone."""
