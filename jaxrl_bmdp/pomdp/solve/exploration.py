"""The policy that collects episodes: it seeks rare visits, or follows a plan."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import apply_if, get_namespace
from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.em import Posterior, SymbolBatch
from jaxrl_bmdp.pomdp.measurement import RewardScale
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.planning.finite_horizon import LayeredVectors, improve_vectors, init_vectors
from jaxrl_bmdp.pomdp.policies import PolicyGraph
from jaxrl_bmdp.pomdp.probability import TINY, einsum, normalise_rows
from jaxrl_bmdp.pomdp.solve.buffer import BATCH_SIZE, Buffer, FoldSelection
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.solve.fitting import Fit, build_model, estimate_tables, sum_posteriors

_BELIEF_POINTS = 64


class Mode(enum.IntEnum):
    """How an episode chooses its actions. All but `PLAN` also take some uniform ones.

    Attributes:
        PLAN: Follows the policy graph.
        EXPLORE: Seeks rare visits.
        REPLAY: Repeats the actions of the best episode, which the model may not explain yet.
        UNIFORM: Reaches whatever uniform actions do, even if the model is wrong.
    """

    PLAN, EXPLORE, REPLAY, UNIFORM = range(4)


def _assign_modes(rows: Array | np.ndarray, is_test: ArrayLike, config: SolveConfig) -> Array:
    """The `Mode` of these `rows` of a batch. In the test, half of them follow the plan."""
    xp = get_namespace((rows, is_test, config))
    is_exploring = rows < BATCH_SIZE * xp.where(is_test, 0.5, config.exploring_fraction)
    modes = xp.where(is_exploring, Mode.EXPLORE.value, Mode.PLAN.value)
    return xp.int32(xp.where(rows < BATCH_SIZE // 8, Mode.REPLAY.value + rows % 2, modes))


@jit(static_argnums=2)
def measure_rewards(
    buffer: Buffer, test_count: ArrayLike, num_actions: int, config: SolveConfig
) -> RewardScale:
    """The scale for the plans of the latest half of the episodes, which end in `test_count`."""
    ages, size = buffer.ages, buffer.size
    modes = _assign_modes((-1 - ages) % BATCH_SIZE, ages < test_count, config)
    is_on_policy = (modes == Mode.PLAN.value) & (ages < size // 2)
    return RewardScale.create(buffer.episodes, size, is_on_policy[:, None], num_actions)


class _Memory(struct.PyTreeNode):
    """An episode's random choices, and then what it has observed.

    Attributes:
        action_values: `[H, 2, A, S]` of the bonuses, before `marker` has occurred and after.
        noise: The probability of a uniform action.
        prior: `[S]` the belief before the next observation.
    """

    mode: Array
    action_values: Array
    marker: Array
    noise: Array
    prior: Array
    action: Array
    node: Array
    is_marked: Array


@stored("pomdp.solve.exploration_policy")
class ExplorationPolicy(struct.PyTreeNode):
    """Acts on symbols, by the `Mode` in each episode's memory.

    Attributes:
        bonuses: `[O, H, A, S]` for the visits after each symbol has occurred. An exploring episode
            samples one symbol as its marker, weights the bonuses at random, and follows QMDP.
        has_occurred: `[O]` which symbols can be markers.
        best_actions: `[H]` those of the episode with the highest return.
        graph: The optimistic plan, or if `is_test` the one that the run returns.
        modes: `[BATCH_SIZE]` the mode of each episode of a batch.
    """

    model: Model
    bonuses: Array
    has_occurred: Array
    best_actions: Array
    graph: PolicyGraph
    modes: Array
    is_test: Array

    def init(self, key: Array) -> _Memory:
        model, (horizon, num_actions, num_states) = self.model, self.model.rewards.shape
        ends = np.cumsum([1, len(self.has_occurred), num_states, model.rewards.size])
        uniforms = jax.random.uniform(make_philox_key(key), (int(ends[-1]),), jnp.float32)
        noise, by_symbol, by_state, by_step = jnp.split(uniforms, ends[:-1])
        marker = (self.has_occurred + by_symbol).argmax()
        marker_probabilities = model.emissions[0, ..., marker]
        # Each step weights the actions anew, so they are uniform where the model has one state.
        weights = jnp.log1p(-by_state) * jnp.log1p(-by_step).reshape(horizon, 1, num_actions, -1)

        def back_up(values: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            transitions, bonuses = inputs
            unmarked = values[0] + marker_probabilities * (values[1] - values[0])
            next_values = jnp.stack(jnp.broadcast_arrays(unmarked, values[1]))
            action_values = bonuses + einsum("ast,mat->mas", transitions, next_values)
            return action_values.max(1), action_values

        bonuses = weights * jnp.stack([self.bonuses.min(0), self.bonuses[marker]], axis=1)
        final_values = jnp.zeros((2, num_states), jnp.float32)
        values = jax.lax.scan(back_up, final_values, (model.transitions, bonuses), reverse=True)[1]
        # Squaring leaves many episodes nearly free of noise. The mean is half an action each.
        noise, zero = 1.5 * noise[0] ** 2 / horizon, jnp.int32(0)
        return _Memory(zero, values, marker, noise, model.start, zero, zero, jnp.bool(False))

    def act(self, key: Array, memory: _Memory, obs: Array, layer: Array) -> tuple[Array, _Memory]:
        model, graph, obs = self.model, self.graph, obs.reshape(()).astype(jnp.int32)
        emissions = jnp.where(layer == 0, model.first_emissions, model.emissions[0])
        belief = normalise_rows(memory.prior * (emissions[memory.action, :, obs] + TINY**0.5))
        is_marked = memory.is_marked | (obs == memory.marker)
        node = graph.edges[layer, memory.node, obs]
        uniform = jax.random.uniform(make_philox_key(key), (2,), jnp.float32)
        by_mode = (
            graph.actions[layer, node],
            (memory.action_values[layer, jnp.int32(is_marked)] * belief).sum(-1).argmax(),
            self.best_actions[layer],
            uniform[0] * model.num_actions,
        )
        is_random = (uniform[1] < memory.noise) & (memory.mode != Mode.PLAN.value)
        mode = jnp.where(is_random, Mode.UNIFORM.value, memory.mode)
        action = jax.lax.select_n(mode, *map(jnp.int32, by_mode))
        joint = jax.nn.one_hot(action, model.num_actions, dtype=belief.dtype)[:, None] * belief
        prior = einsum("as,ast->t", joint, model.transitions[layer])
        return action, memory.replace(prior=prior, action=action, node=node, is_marked=is_marked)


@jit(static_argnums=3)
def _plan_model(
    model: Model, discount: ArrayLike, sweep_count: ArrayLike, point_count: int
) -> LayeredVectors:
    model = discount_rewards(model, discount)
    return improve_vectors(model, init_vectors(model, point_count), jnp.asarray(sweep_count))


def discount_rewards(model: Model, discount: ArrayLike) -> Model:
    """Weights the rewards of step t by `discount ** t`, which may be traced."""
    weights = jnp.float32(discount) ** jnp.arange(model.horizon, dtype=jnp.float32)
    return model.replace(rewards=model.rewards * weights[:, None, None])


def _count_final_points(num_states: int) -> int:
    """A small model reuses the planner that the stages compiled."""
    return _BELIEF_POINTS * (4 if num_states > _BELIEF_POINTS // 2 else 1)


def plan_final_policy(model: Model, discount: ArrayLike) -> LayeredVectors:
    """The plan that the last stage measures, and that the run returns."""
    return _plan_model(model, discount, np.int32(6), _count_final_points(model.num_states))


def _plan_exploration(model: Model, discount: ArrayLike) -> PolicyGraph:
    """A faster plan. Copies of its last node pad it to the shapes of the final one."""
    graph = _plan_model(model, discount, np.int32(2), _BELIEF_POINTS).graph
    if (point_count := _count_final_points(model.num_states)) == _BELIEF_POINTS:
        return graph
    nodes = np.minimum(np.arange(point_count), _BELIEF_POINTS - 1)
    return jax.tree.map(lambda leaf: leaf[:, nodes], graph)


def compute_bonuses(fit: Fit, visits: Array, num_states: int) -> Array:
    """`[H, A, num_states]` the inverse square root of the visits behind each row of the model.

    An end state is past `fit.state_count`, so it has none.
    """
    return (fit.is_active * jax.lax.rsqrt(1 + fit.pool_if_shared(visits)))[..., :num_states]


@jit(static_argnums=(2, 3))
def _count_marked_visits(
    chunk: SymbolBatch, posterior: Posterior, num_actions: int, symbol_count: int
) -> Array:
    """`[O, H, A, S]` the visits in episodes where each symbol had occurred."""
    states = (posterior.states * chunk.is_live[..., None])[:-1, :, None]
    visits = jax.nn.one_hot(chunk.actions, num_actions, dtype=jnp.float32)[..., None] * states
    has_occurred = jax.lax.cummax(jax.nn.one_hot(chunk.symbols[:-1], symbol_count, dtype="f4"))
    return einsum("hno,hnas->ohas", has_occurred, visits)


@jit
def _compute_incentives(
    fit: Fit, model: Model, data: FoldSelection, visits: Array, ratio: Array, config: SolveConfig
) -> tuple[Array, Array, Array, Array]:
    """The optimistic rewards, and the `bonuses`, `has_occurred` and `best_actions` of a policy."""
    episodes, num_states = data.buffer.episodes, model.num_states
    bonuses = config.optimism * data.scale.span * compute_bonuses(fit, fit.visits, num_states)
    returns = jnp.where(data.buffer.is_filled[:, 0], episodes.rewards.sum(1), -jnp.inf)
    return (
        model.rewards + bonuses,
        jax.vmap(lambda visits: compute_bonuses(fit, ratio * visits, num_states))(visits),
        visits.max((1, 2, 3)) > 0,
        episodes.actions[returns.argmax()],
    )


def make_exploration_policy(
    fit: Fit,
    buffer: Buffer,
    discount: ArrayLike,
    num_states: int,
    is_test: Array,
    config: SolveConfig,
) -> ExplorationPolicy:
    """The policy of the next stage."""
    tables = estimate_tables(fit, config)
    model = build_model(tables, num_states, buffer.can_end)
    data = buffer.select_all(measure_rewards(buffer, np.int32(0), model.num_actions, config))
    symbol_count = tables.emissions.shape[-1]

    def count_visits(chunk: SymbolBatch, posterior: Posterior) -> Array:
        return _count_marked_visits(chunk, posterior, model.num_actions, symbol_count)

    visits = sum_posteriors(count_visits, (symbol_count, *tables.rewards.shape), fit, tables, data)
    incentives = _compute_incentives(fit, model, data, *visits, config)
    graph = _plan_exploration(model.replace(rewards=incentives[0]), discount)
    graph = apply_if(is_test, lambda _: plan_final_policy(model, discount).graph, graph)
    modes = _assign_modes(np.arange(BATCH_SIZE), is_test, config)
    return ExplorationPolicy(model, *incentives[1:], graph, modes, is_test)
