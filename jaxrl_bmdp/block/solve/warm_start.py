"""Starts `solve` from an earlier `Solution`."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp._utils.trees import PyTree
from jaxrl_bmdp.block.solve.buffer import EncodedEpisodes
from jaxrl_bmdp.block.solve.settings import SolveSettings
from jaxrl_bmdp.block.solve.solution import CodePolicy, Solution
from jaxrl_bmdp.block.solve.stage import store_episodes
from jaxrl_bmdp.block.solve.state import LearnedTables, SolveState, TableSizes, enlarge_tables
from jaxrl_bmdp.core.policies import Uniform
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.rollout import rollout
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


@jit(static_argnames="count")
def _play_guided(state: SolveState, env: Environment, solution: Solution, count: int) -> SolveState:
    """Fills the buffer with episodes that head for the deepest layer that `solution` knows."""
    model = solution.cover.model
    deepest = jnp.minimum(model.probabilities.any(1).sum(), env.horizon - 1)
    routes = model.plan_routes(deepest, solution.cover.layer_codes[deepest])
    policy = solution.policy.replace(actions=jnp.vstack([solution.policy.actions[None], routes]))
    key = derive_keys(state.key, state.episodes, (5,))[4]
    played = rollout(key, env, _GuidePolicy(policy, Uniform(env.num_actions)), episodes=count)
    codes = jnp.zeros((count, env.horizon + 1), jnp.int32)
    return store_episodes(state, played, EncodedEpisodes.create(played, codes))


def apply_warm_start(settings: SolveSettings, state: SolveState, env: Environment) -> SolveState:
    """Continues from the encoder and counts of `settings.warm_start`.

    A solution in format version 1 has no counts, so its policies collect the first episodes.
    """
    solution, sizes = settings.warm_start, state.tables.sizes
    assert solution is not None
    if solution.counts is None:
        count = min(_GUIDED_EPISODES_PER_LAYER * env.horizon, state.buffer.capacity // 2)
        return _play_guided(state, env, solution, max(min(count, settings.episode_limit // 2), 1))
    # The other two fields are placeholders, which the first review replaces.
    tables: LearnedTables = state.tables.replace(
        encoder=solution.policy.encoder, counts=solution.counts, examples=solution.code_examples[0]
    )
    codes, edges = max(sizes.codes, tables.sizes.codes), max(sizes.edges, tables.sizes.edges)
    prior = solution.counts.starts.sum().astype(jnp.int32)
    # A fit on fewer episodes than this would lose codes for lack of evidence.
    first_fit = jnp.minimum(prior, state.buffer.capacity) // 2
    tables = enlarge_tables(tables, dataclasses.replace(sizes, codes=codes, edges=edges))
    # An ok solution's policy has had its test.
    test_episodes = jnp.int32(solution.status.ok * math.ceil(settings.config.min_test_episodes))
    assessment = tables.assessment.replace(
        bounds=solution.value_bounds, test_episodes=test_episodes
    )
    return state.replace(
        tables=tables.replace(assessment=assessment),
        schedule=state.schedule.replace(prior_episodes=prior, first_fit=first_fit),
    )
