"""The policy that collects episodes, and the plans that it is made from."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.em import SymbolBatch, Tables, infer_states
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.planning.finite_horizon import LayeredVectors, improve_vectors, init_vectors
from jaxrl_bmdp.pomdp.probability import einsum, normalise_rows, sample_index
from jaxrl_bmdp.pomdp.solve.buffer import Buffer, FoldSelection
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.solve.fitting import Fit, build_model, estimate_tables

_SWEEPS = 2


@jit
def discount_rewards(model: Model, discount: ArrayLike) -> Model:
    """Weights the rewards of step t by `discount ** t`, which may be traced."""
    weights = jnp.float32(discount) ** jnp.arange(model.horizon, dtype=jnp.float32)
    return model.replace(rewards=model.rewards * weights[:, None, None])


@stored("pomdp.solve.exploration_policy")
class ExplorationPolicy(struct.PyTreeNode):
    """Acts on symbols. Each episode either seeks rare visits, or follows an optimistic plan.

    Attributes:
        bonuses: `[O, H, A, S]` for the visits after each symbol has occurred. An exploring episode
            samples one symbol as its marker, weights the bonuses at random, and follows QMDP.
        marker_weights: `[O]` the relative probability of each marker.
        plan: The plan that the other episodes follow.
    """

    model: Model
    bonuses: Array
    marker_weights: Array
    plan: LayeredVectors
    config: SolveConfig

    def init(self, key: Array) -> PyTree:
        model, size = self.model, self.model.rewards[0].size
        uniforms = jax.random.uniform(make_philox_key(key), (size + 2,), jnp.float32)
        weights = -jnp.log1p(-uniforms[2:]).reshape(model.rewards.shape[1:])
        marker = sample_index(make_philox_key(key, 1), self.marker_weights)
        marker_probabilities = model.emissions[0, ..., marker]

        def back_up(values: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
            """Backs up `[2, S]` values: before the marker has occurred, and after."""
            transitions, *bonuses = inputs
            unmarked = values[0] + marker_probabilities * (values[1] - values[0])
            next_values = jnp.stack(jnp.broadcast_arrays(unmarked, values[1]))
            action_values = einsum("ast,mat->mas", transitions, next_values)
            action_values += weights * jnp.stack(bonuses)
            return action_values.max(1), action_values

        inputs = model.transitions, self.bonuses.min(0), self.bonuses[marker]
        final_values = jnp.zeros((2, model.num_states), jnp.float32)
        action_values = jax.lax.scan(back_up, final_values, inputs, reverse=True)[1]
        is_exploring = uniforms[0] < self.config.exploring_fraction
        # Squaring leaves many episodes nearly free of noise. The mean of the square is 1 / 3.
        noise = 3 * uniforms[1] ** 2 * self.config.random_actions / model.horizon
        return (action_values, marker, is_exploring, noise), (model.start, jnp.int32(0), False)

    def act(self, key: Array, memory: PyTree, obs: Array, layer: Array) -> tuple[Array, PyTree]:
        (action_values, marker, is_exploring, noise), (belief, action, is_marked) = memory
        belief = jnp.float32(self.model.update(belief, action, obs, layer)[0])
        is_marked |= obs.reshape(()) == marker
        node = einsum("ns,s->n", self.plan.vectors[layer], belief).argmax()
        exploring_action = (action_values[layer, jnp.int32(is_marked)] * belief).sum(-1).argmax()
        action = jnp.where(is_exploring, exploring_action, self.plan.graph.actions[layer, node])
        uniform = jax.random.uniform(make_philox_key(key), (), jnp.float32)
        random_action = uniform / jnp.minimum(noise, 1) * self.model.num_actions
        action = jnp.where(uniform < noise, random_action, action).astype(jnp.int32)
        return action, (memory[0], (belief, action, is_marked))


@jit(static_argnums=1)
def plan_model(model: Model, point_count: int, sweep_count: ArrayLike) -> LayeredVectors:
    """Runs `sweep_count` sweeps of point-based value iteration."""
    return improve_vectors(model, init_vectors(model, point_count), jnp.int32(sweep_count))


def compute_bonuses(fit: Fit, visits: Array, num_states: int) -> Array:
    """`[H, A, S]` the inverse square root of the visits behind each row of the model."""
    return (fit.is_active * jax.lax.rsqrt(1 + fit.pool_if_shared(visits)))[..., :num_states]


def _count_marked_visits(tables: Tables, data: FoldSelection, config: SolveConfig) -> Array:
    """`[O, H, A, S]` the visits in episodes where each symbol had occurred."""
    _, num_actions, _, symbol_count = tables.emissions.shape

    def count_chunk(chunk: SymbolBatch) -> Array:
        states = infer_states(tables, chunk).states[:-1] * chunk.weights[:, None]
        visits = (
            jnp.float32(jax.nn.one_hot(chunk.actions, num_actions))[..., None] * states[:, :, None]
        )
        has_occurred = jax.lax.cummax(jax.nn.one_hot(chunk.symbols[:-1], symbol_count, dtype="f4"))
        return einsum("hno,hnas->ohas", has_occurred, visits)

    chunk_count = jnp.minimum(config.refit_chunks, data.chunk_count)
    return data.sum_chunks(count_chunk, 0, chunk_count) * data.chunk_count / chunk_count


@jit(static_argnums=4)
def _add_bonuses(
    fit: Fit,
    tables: Tables,
    buffer: Buffer,
    discount: ArrayLike,
    num_states: int,
    config: SolveConfig,
) -> tuple[Model, Array, Array]:
    """The model with optimistic rewards, and the bonuses and weights of the markers."""
    model = build_model(tables, num_states)
    bonuses = compute_bonuses(fit, fit.visits, num_states)
    model = model.replace(rewards=model.rewards + config.optimism * buffer.reward_range * bonuses)
    visits = _count_marked_visits(tables, buffer.select_all(), config)
    bonuses = jax.vmap(lambda visits: compute_bonuses(fit, visits, num_states))(visits)
    marker_weights = normalise_rows(jnp.minimum(visits.sum((1, 2, 3)), 1))
    return discount_rewards(model, discount), bonuses, marker_weights


def make_exploration_policy(
    fit: Fit, buffer: Buffer, discount: ArrayLike, num_states: int, config: SolveConfig
) -> ExplorationPolicy:
    """The policy of the next stage."""
    tables = estimate_tables(fit, config)
    model, bonuses, marker_weights = _add_bonuses(fit, tables, buffer, discount, num_states, config)
    plan = plan_model(model, config.points, _SWEEPS)
    return ExplorationPolicy(model, bonuses, marker_weights, plan, config)
