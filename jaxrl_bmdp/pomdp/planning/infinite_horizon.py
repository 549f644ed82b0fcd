"""Infinite-horizon point-based policy iteration with fixed shapes, for `jit` and `vmap`."""

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.planning import batched
from jaxrl_bmdp.pomdp.planning.backup import Dynamics, project_vectors
from jaxrl_bmdp.pomdp.planning.fixed_point import bound_fixed_point, get_reward_unit
from jaxrl_bmdp.pomdp.policies import BeliefPolicy

DEFAULT_SWEEPS = 100
SWEEPS_PER_ITERATION = 10
_TRAJECTORY_LENGTH = 32
_EXPLORATION_PROBABILITY = 0.2
_RELATIVE_TOLERANCE = 1e-5


class AlphaVectors(struct.PyTreeNode):
    """`[N, S]` alpha vectors and their `[N]` actions."""

    vectors: Array
    actions: Array


class StationaryVectors(struct.PyTreeNode):
    """The state between iterations.

    Attributes:
        current: The vectors that the next sweep improves.
        controller: The vectors of the best finite-state controller so far.
        value: Its value from the start.
    """

    key: Array
    current: AlphaVectors
    controller: AlphaVectors
    value: Array

    def get_policy(self, model: Model) -> BeliefPolicy:
        """The policy that is greedy on `controller`, and so earns at least `value`."""
        return BeliefPolicy(model, self.controller.vectors[None], self.controller.actions[None])


def _get_tolerance(model: Model) -> Array:
    return _RELATIVE_TOLERANCE * get_reward_unit(model.rewards)


def _evaluate_controller(model: Model, nodes: AlphaVectors, edges: Array) -> AlphaVectors:
    """Replaces the vectors of `nodes` by lower bounds on their values under `[N, O]` `edges`."""
    (transitions, emissions), indices = batched.get_dynamics(model, 0), jnp.arange(len(edges))
    # Each node has its own action's emissions, so only the transitions are applied for all actions.
    dynamics = Dynamics(transitions, emissions[nodes.actions])

    def apply_bellman_operator(vectors: Array) -> Array:
        values = jax.vmap(project_vectors, (Dynamics(0, None), None, None))(
            dynamics, vectors, edges
        )
        return model.rewards[0, nodes.actions] + model.discount * values[nodes.actions, indices]

    vectors, _ = bound_fixed_point(
        apply_bellman_operator, nodes.vectors, model.discount, _get_tolerance(model)
    )
    return nodes.replace(vectors=vectors)


def init_vectors(model: Model, point_count: int) -> StationaryVectors:
    """The values of the policies that repeat one action."""
    model, actions = batched.quantise_observations(model), jnp.arange(model.num_actions)
    nodes = AlphaVectors(model.rewards[0], actions.astype(jnp.int32))
    nodes = _evaluate_controller(model, nodes, jnp.tile(actions[:, None], model.num_observations))
    ranking = jnp.argsort(-nodes.vectors @ model.start)[jnp.arange(point_count) % len(actions)]
    nodes = jax.tree.map(lambda leaf: leaf[ranking], nodes)
    value = batched.compute_start_value(model, nodes.vectors)
    return StationaryVectors(jax.random.key(0), nodes, nodes, value)


def _sample_beliefs(key: Array, model: Model, guide: AlphaVectors) -> Array:
    """N beliefs that cover the trajectories of an epsilon-greedy policy on `guide`."""
    count, first_joints = len(guide.actions), model.compute_first_joints()

    def sample_posteriors(key: Array, joints: Array) -> Array:
        symbols = jax.random.categorical(key, jnp.log(joints.sum(-1)))
        return batched.normalise_beliefs(joints[jnp.arange(count), symbols])

    def advance_trajectories(beliefs: Array, key: Array) -> tuple[Array, Array]:
        action_key, symbol_key = jax.random.split(key)
        greedy = jax.nn.one_hot(
            guide.actions[(beliefs @ guide.vectors.T).argmax(-1)], model.num_actions
        )
        weights = (
            1 - _EXPLORATION_PROBABILITY
        ) * greedy + _EXPLORATION_PROBABILITY / model.num_actions
        actions = jax.random.categorical(action_key, jnp.log(weights))
        joints = batched.predict_successors(model, 0, beliefs)[jnp.arange(count), actions]
        return sample_posteriors(symbol_key, joints), beliefs

    keys = jax.random.split(key, _TRAJECTORY_LENGTH + 1)
    first = sample_posteriors(keys[0], jnp.broadcast_to(first_joints, (count, *first_joints.shape)))
    beliefs = jax.lax.scan(advance_trajectories, first, keys[1:])[1]
    weights = model.discount ** jnp.arange(_TRAJECTORY_LENGTH, dtype=float)
    return batched.normalise_beliefs(
        batched.select_beliefs(beliefs * weights[:, None, None], count)
    )


def _keep_best(beliefs: Array, *candidates: AlphaVectors) -> AlphaVectors:
    """For each belief, the best vector among all `candidates`."""
    merged = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *candidates)
    best = (beliefs @ merged.vectors.T).argmax(-1)
    return jax.tree.map(lambda leaf: leaf[best], merged)


def improve_vectors(
    model: Model, state: StationaryVectors, sweep_count: Array
) -> StationaryVectors:
    """Samples new beliefs, backs them up `sweep_count` times, and evaluates their controller."""
    model, (key, sample_key) = batched.quantise_observations(model), jax.random.split(state.key)
    beliefs = _sample_beliefs(sample_key, model, state.current)

    def run_sweep(_: int, carry: tuple) -> tuple[AlphaVectors, AlphaVectors, Array]:
        current = _keep_best(beliefs, *carry[:2])
        vectors, actions, edges = batched.back_up_layer(model, 0, beliefs, current.vectors)
        return AlphaVectors(vectors, actions), current, edges

    edges = jnp.zeros((len(beliefs), model.num_observations), jnp.int32)
    backups, current, edges = jax.lax.fori_loop(
        0, sweep_count, run_sweep, (state.current, state.controller, edges)
    )
    # Vector n of `current` is the best at belief n, so its backup replaces it as edge target.
    controller = _evaluate_controller(model, backups, edges)
    value = batched.compute_start_value(model, controller.vectors)
    best = optax.tree.where(
        value > state.value, (controller, value), (state.controller, state.value)
    )
    return StationaryVectors(key, _keep_best(beliefs, controller, backups, current), *best)


def compute_informed_bound(model: Model) -> Array:
    """`[A, S]` upper bounds on the action values."""
    return bound_fixed_point(
        lambda q_values: batched.back_up_informed_bound(model, 0, q_values),
        model.rewards[0],
        model.discount,
        _get_tolerance(model),
    )[1]
