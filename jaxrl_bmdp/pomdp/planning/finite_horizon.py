"""Finite-horizon point-based value iteration with fixed shapes, for `jit` and `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.tree_util import Partial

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


def _collect_beliefs(model: Model, joints: Array, inputs: tuple) -> tuple[Array, Array]:
    layer, vectors, actions = inputs
    beliefs = batched.select_beliefs(joints, len(vectors))
    greedy_actions = actions[(beliefs @ vectors.T).argmax(-1)]
    weights = _EXPLORATION_WEIGHT + jax.nn.one_hot(greedy_actions, model.num_actions)
    successors = batched.predict_successors(model, layer, beliefs) * weights[..., None, None]
    return successors, batched.normalise_beliefs(beliefs)


def _back_up_beliefs(model: Model, next_vectors: Array, inputs: tuple) -> tuple[Array, tuple]:
    layer, beliefs = inputs
    nodes = batched.back_up_layer(model, layer, beliefs, next_vectors)
    return nodes[0], nodes


@jax.default_matmul_precision("highest")
def sweep_layers(
    model: Model, guide: LayeredVectors, scan: Callable[..., Any] = jax.lax.scan
) -> LayeredVectors:
    """Collects beliefs forward, mostly along the actions of `guide`, then backs them up.

    Args:
        scan: The loop over the layers. Its function is a pytree.
    """
    model, layers = batched.quantise_observations(model), jnp.arange(model.horizon)
    first_joints = model.compute_first_joints()
    joints = jnp.zeros((guide.vectors.shape[1], model.num_actions, *first_joints.shape))
    beliefs = scan(
        Partial(_collect_beliefs, model),
        joints.at[0, 0].set(first_joints),
        (layers, guide.vectors, guide.graph.actions),
    )[1]
    vectors, actions, edges = scan(
        Partial(_back_up_beliefs, model),
        jnp.zeros_like(beliefs[0]),
        (layers, beliefs),
        reverse=True,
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
