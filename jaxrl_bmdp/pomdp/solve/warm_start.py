"""Continues from an earlier solution."""

import jax
import jax.numpy as jnp

from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.validation import get_observation_spec
from jaxrl_bmdp.pomdp.solve.merging import map_states
from jaxrl_bmdp.pomdp.solve.selection import Search
from jaxrl_bmdp.pomdp.solve.state import Solution, SolveState


def check_warm_start(solution: Solution, env: Environment) -> None:
    """Refuses a `solution` that is not of one run on an environment with the sizes of `env`."""
    if not isinstance(solution, Solution):
        raise TypeError(f"warm_start must be a pomdp.Solution, not {type(solution).__name__}")
    if jnp.ndim(solution.episodes):
        raise ValueError("warm_start must be of one seed; select one with take(warm_start, index)")
    spec, observations = get_observation_spec(env), solution.buffer.episodes.observations
    for name, earlier, current in (
        ("horizon", solution.model.horizon, env.horizon),
        ("num_actions", solution.model.num_actions, env.num_actions),
        ("observation shape", observations.shape[2:], spec.shape),
        ("observation dtype", observations.dtype, spec.dtype),
    ):
        if earlier != current:
            raise ValueError(f"warm_start has {name} {earlier}, but env has {current}")


def apply_warm_start(state: SolveState, solution: Solution) -> SolveState:
    """Copies the episodes, the encoder and both models into the tables of `state`."""
    earlier, search = solution.buffer, solution.search
    count = min(earlier.capacity, state.buffer.capacity)
    rows = (earlier.count - count + jnp.arange(count)) % earlier.capacity
    buffer = state.buffer.append(*take((earlier.episodes, earlier.symbols), rows))
    bins = buffer.reward_bins.at[:count].set(take(earlier.reward_bins, rows))
    mapping = jnp.eye(search.selected.capacity, state.search.selected.capacity, dtype=jnp.float32)
    selected, alternative = (
        map_states(fit, mapping, fit.state_count) for fit in (search.selected, search.alternative)
    )
    return state.replace(
        buffer=buffer.replace(reward_bins=bins),
        encoder=solution.encoder and solution.encoder.replace(fitted_count=jnp.int32(0)),
        search=jax.tree.map(jnp.asarray, Search(selected, alternative, search.round_count)),
    )
