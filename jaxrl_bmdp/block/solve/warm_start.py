"""Starts `solve` from an earlier `Solution`."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.control_flow import get_namespace
from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp._utils.trees import PyTree
from jaxrl_bmdp.block.solve.settings import SolveSettings
from jaxrl_bmdp.block.solve.solution import CodePolicy, Solution
from jaxrl_bmdp.block.solve.stage import collect_with_policy
from jaxrl_bmdp.block.solve.state import SolveState, TableSizes
from jaxrl_bmdp.core.policies import Uniform
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.representation.encoder import Encoder

_GUIDED_EPISODES_PER_LAYER = 16


def check_warm_start(solution: Solution, sizes: TableSizes) -> None:
    """Refuses a `solution` that is not one seed's result for a problem of these `sizes`."""
    if not isinstance(solution, Solution):
        raise TypeError(f"warm_start must be a Solution, but is a {type(solution).__name__}")
    if jnp.ndim(solution.episodes):
        raise ValueError("warm_start must be of one seed; pick one with take(warm_start, index)")
    examples, encoder = solution.code_examples, solution.policy.encoder
    comparisons = {
        "horizon": (solution.cover.horizon, sizes.horizon),
        "num_actions": (solution.cover.model.num_actions, sizes.num_actions),
        "observation shape": (examples.shape[3:], sizes.spec.shape),
        "observation dtype": (examples.dtype, sizes.spec.dtype),
    }
    if isinstance(encoder, Encoder):
        comparisons["decoder"] = (encoder.module, sizes.module)
        comparisons["proposals"] = (encoder.uses_inputs, sizes.uses_inputs)
    for name, (earlier, current) in comparisons.items():
        if earlier != current:
            raise ValueError(f"warm_start has the {name} {earlier}, but this run has {current}")


class _GuidePolicy(struct.PyTreeNode):
    """Follows one of the `[P, H, K]` action tables of `policy`, then acts uniformly.

    Its memory is the table's index, the layer at which it stops, and the memory of `policy`.
    """

    policy: CodePolicy
    uniform: Uniform

    def init(self, key: Array) -> PyTree:
        limits = jnp.array([len(self.policy.actions), self.policy.horizon + 1])
        index, stop = jax.random.randint(make_philox_key(key), (2,), 0, limits, jnp.int32)
        return index, stop, self.policy.init(key)

    def act(self, key: Array, memory: PyTree, obs: Array, layer: Array) -> tuple[Array, PyTree]:
        index, stop, previous = memory
        code = self.policy.encoder.assign_code(obs, layer, previous)
        random_action = self.uniform.act(key, (), obs, layer)[0]
        action = jnp.where(layer < stop, self.policy.actions[index, layer, code], random_action)
        return action, (index, stop, (code, action))


def _play_guided(
    settings: SolveSettings, state: SolveState, env: Environment, solution: Solution
) -> SolveState:
    """Fills the buffer with episodes that head for the deepest layer that `solution` knows."""
    model, xp = solution.cover.model, get_namespace(settings.episode_limit)
    deepest = jnp.minimum(model.probabilities.any(1).sum(), env.horizon - 1)
    routes = model.plan_routes(deepest, solution.cover.layer_codes[deepest])
    policy = solution.policy.replace(actions=jnp.vstack([solution.policy.actions[None], routes]))
    count = min(_GUIDED_EPISODES_PER_LAYER * env.horizon, state.buffer.capacity // 2)
    schedule, target = state.schedule, xp.int32(xp.minimum(count, settings.episode_limit // 2))
    state = state.replace(schedule=schedule.replace(target=target))
    state = collect_with_policy(
        settings, state, env, _GuidePolicy(policy, Uniform(env.num_actions))
    )
    return state.replace(schedule=schedule.replace(target=schedule.target + state.episodes))


def apply_warm_start(settings: SolveSettings, state: SolveState, env: Environment) -> SolveState:
    """Continues from the encoder and counts of `settings.warm_start`.

    A solution in format version 1 has no counts, so its policies collect the first episodes.
    """
    solution = settings.warm_start
    assert solution is not None
    if solution.counts is None or not isinstance(solution.policy.encoder, Encoder):
        return _play_guided(settings, state, env, solution)
    return state.restore_tables(solution.policy.encoder, solution.counts, solution.code_examples[0])
