"""Finite-horizon point-based value iteration with fixed shapes, for `jit` and `vmap`."""

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.planning import batched
from jaxrl_bmdp.pomdp.policies import BeliefPolicy, PolicyGraph

DEFAULT_SWEEPS = 3
SWEEPS_PER_ITERATION = 1
_EXPLORATION_WEIGHT = 0.05


class LayeredVectors(struct.PyTreeNode):
    """A policy graph, the `[H, N, S]` alpha vectors of its nodes, and its value from the start."""

    graph: PolicyGraph
    vectors: Array
    value: Array

    def get_policy(self, model: Model) -> PolicyGraph | BeliefPolicy:
        """The graph itself, or for real observations the policy that filters."""
        if model.basis is None:
            return self.graph
        return BeliefPolicy(model, self.vectors, self.graph.actions)


def init_vectors(model: Model, point_count: int) -> LayeredVectors:
    """Vectors that prefer no action, to guide the first sweep."""
    edges = jnp.zeros((model.horizon, point_count, batched.count_symbols(model)), jnp.int32)
    vectors = jnp.zeros((model.horizon, point_count, model.num_states))
    graph = PolicyGraph(edges, edges[..., 0] - 1)
    return LayeredVectors(graph, vectors, jnp.full((), -jnp.inf, float))


@jax.default_matmul_precision("highest")
def sweep_layers(model: Model, guide: LayeredVectors) -> LayeredVectors:
    """Collects beliefs forward, mostly along the actions of `guide`, then backs them up."""
    model, layers = batched.quantise_observations(model), jnp.arange(model.horizon)
    point_count = guide.vectors.shape[1]

    def collect_beliefs(joints: Array, layer: Array) -> tuple[Array, Array]:
        beliefs = batched.select_beliefs(joints, point_count)
        vectors, actions = take((guide.vectors, guide.graph.actions), layer)
        greedy_actions = actions[(beliefs @ vectors.T).argmax(-1)]
        weights = _EXPLORATION_WEIGHT + jax.nn.one_hot(greedy_actions, model.num_actions)
        successors = batched.predict_successors(model, layer, beliefs) * weights[..., None, None]
        return successors, batched.normalise_beliefs(beliefs)

    def back_up_beliefs(next_vectors: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple]:
        nodes = batched.back_up_layer(model, *inputs, next_vectors)
        return nodes[0], nodes

    first_joints = model.compute_first_joints()
    joints = jnp.zeros((point_count, model.num_actions, *first_joints.shape))
    beliefs = jax.lax.scan(collect_beliefs, joints.at[0, 0].set(first_joints), layers)[1]
    vectors, actions, edges = jax.lax.scan(
        back_up_beliefs, jnp.zeros_like(beliefs[0]), (layers, beliefs), reverse=True
    )[1]
    first_values = first_joints @ vectors[0].T
    edges = jnp.roll(edges, 1, axis=0).at[0].set(first_values.argmax(-1).astype(jnp.int32))
    return LayeredVectors(PolicyGraph(edges, actions), vectors, first_values.max(-1).sum())


def improve_vectors(model: Model, best: LayeredVectors, sweep_count: Array) -> LayeredVectors:
    """Runs `sweep_count` sweeps, each guided by the best result so far, and returns the best."""

    def run_sweep(_: int, best: LayeredVectors) -> LayeredVectors:
        candidate = sweep_layers(model, best)
        return optax.tree.where(candidate.value > best.value, candidate, best)

    return jax.lax.fori_loop(0, sweep_count, run_sweep, best)


def compute_informed_bound(model: Model) -> Array:
    """`[A, S]` upper bounds on the action values of the first layer."""
    return jax.lax.fori_loop(
        0,
        model.horizon,
        lambda i, q_values: batched.back_up_informed_bound(model, model.horizon - 1 - i, q_values),
        jnp.zeros(model.rewards.shape[1:]),
    )
