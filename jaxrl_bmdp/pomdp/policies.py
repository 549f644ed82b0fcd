"""Policies for POMDPs, and their exact values on a known model.

A policy returns the invalid action -1 for an observation outside its range, which `evaluate`
reports as an error.
"""

import operator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.core.policies import Uniform
from jaxrl_bmdp.core.protocols import Policy, PyTree
from jaxrl_bmdp.core.validation import check_policy
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.matrices import get_layer, pack_matrices, to_coo
from jaxrl_bmdp.pomdp.model import Model, check_finite_horizon, check_indices, check_model
from jaxrl_bmdp.pomdp.precision import call_in_sufficient_precision, clip_rewards
from jaxrl_bmdp.pomdp.probability import einsum, sample_index

# The filter of a stationary policy is faster on sparse tables above this size.
_MAX_DENSE_FILTER_ENTRIES = 2**18


def _override_action(key: Array, action: Array, uniform_actions: Array | None) -> Array:
    if uniform_actions is None:
        return action
    sampled = jax.random.randint(make_philox_key(key), (), 0, uniform_actions, jnp.int32)
    return jnp.where(uniform_actions > 0, sampled, action)


@stored("pomdp.policy_graph")
class PolicyGraph(struct.PyTreeNode):
    """A policy for integer observations, whose memory is one of N nodes a layer.

    Attributes:
        edges: `[H, N, O]` a layer's node, given the node before (at first 0) and the observation.
        actions: `[H, N]` each node's action.
        uniform_actions: If positive, the policy instead samples uniformly among so many actions.
            A learner sets it if it measured that to earn more.
    """

    edges: Array
    actions: Array
    uniform_actions: Array | None = None

    @property
    def horizon(self) -> int:
        return self.actions.shape[-2]

    def init(self, key: Array) -> Array:
        return jnp.zeros((), jnp.int32)

    def act(self, key: Array, memory: Array, obs: Array, layer: Array) -> tuple[Array, Array]:
        is_valid = check_indices("obs", obs, self.edges.shape[-1])
        node = jnp.asarray(self.edges)[layer, memory, jnp.reshape(obs, ()).astype(jnp.int32)]
        action = _override_action(key, jnp.asarray(self.actions)[layer, node], self.uniform_actions)
        return jnp.where(is_valid, action, -1), node


@stored("pomdp.belief_policy")
class BeliefPolicy(struct.PyTreeNode):
    """A policy that filters with `model`, and acts by the alpha vector that is best for its belief.

    L is the horizon, or 1 for a stationary policy, which runs for any number of steps.

    Attributes:
        vectors: `[L, N, S]` the value of each of N conditional plans, from each state.
        actions: `[L, N]` each plan's first action.
        uniform_actions: See `PolicyGraph`.
    """

    model: Model
    vectors: Array
    actions: Array
    uniform_actions: Array | None = None

    @property
    def horizon(self) -> int | None:
        return self.model.horizon

    def init(self, key: Array) -> tuple[Array, Array]:
        return jnp.asarray(self.model.start, float), jnp.zeros((), jnp.int32)

    def act(
        self, key: Array, memory: tuple[Array, Array], obs: Array, layer: Array
    ) -> tuple[Array, tuple[Array, Array]]:
        belief, log_likelihood = self.model.update(*memory, obs, layer)
        vectors = self.vectors[0] if len(self.vectors) == 1 else get_layer(self.vectors, layer)
        best = einsum("ns,s->n", vectors, belief).argmax()
        action = _override_action(key, get_layer(self.actions, layer)[best], self.uniform_actions)
        action = jnp.where(jnp.isnan(log_likelihood), -1, action)
        return action, (belief, action)


def make_stationary_policy(model: Model, vectors: Any, actions: Any) -> BeliefPolicy:
    """The policy of concrete `[N, S]` `vectors` and `[N]` `actions`."""
    transitions, emissions = (
        pack_matrices(to_coo(table), _MAX_DENSE_FILTER_ENTRIES)
        for table in (model.transitions, model.emissions)
    )
    limit = float(np.finfo(np.float32).max) / 2
    return BeliefPolicy(
        model.replace(transitions=transitions, emissions=emissions, horizon=None),
        np.clip(vectors, -limit, limit)[None],
        actions.astype(np.int32)[None],
    )


@stored("pomdp.mixture")
class Mixture(struct.PyTreeNode):
    """Samples one of R policies at the start of an episode, and follows it.

    Attributes:
        policies: The policies, stacked along a leading axis.
        weights: `[R]` their probabilities.
    """

    policies: PolicyGraph | BeliefPolicy
    weights: Array

    @property
    def horizon(self) -> int | None:
        return self.policies.horizon

    def init(self, key: Array) -> tuple[Array, PyTree]:
        index = sample_index(make_philox_key(key), self.weights)
        return index, take(self.policies, index).init(key)

    def act(self, key: Array, memory: PyTree, obs: Array, layer: Array) -> tuple[Array, PyTree]:
        index, inner_memory = memory
        action, inner_memory = take(self.policies, index).act(key, inner_memory, obs, layer)
        return action, (index, inner_memory)


def _check_graph(model: Model, policy: Policy) -> Array:
    """Refuses a `policy` that is not a graph for `model`. Returns whether its actions are valid."""
    if not isinstance(policy, PolicyGraph) or model.basis is not None:
        raise TypeError("policy must be a PolicyGraph, for integer observations; use evaluate")
    if policy.edges.shape[-1] != model.num_observations:
        raise ValueError(
            f"policy was made for {policy.edges.shape[-1]} observations, "
            f"but model has {model.num_observations}"
        )
    is_valid = check_indices("policy.edges", policy.edges, policy.actions.shape[-1])
    return is_valid & check_indices("policy.actions", policy.actions, model.num_actions)


def _check_arguments(caller: str, model: Model, policy: Policy) -> None:
    check_model(model)
    check_finite_horizon(model, caller)
    check_policy(policy, model)


def _compute_occupancy(model: Model, policy: PolicyGraph, slip: Any) -> Array:
    node_count, action_count = policy.actions.shape[-1], model.num_actions
    if policy.uniform_actions is not None:
        slip = jnp.where(policy.uniform_actions > 0, 1.0, slip)

    def advance_layer(joints: Array, layer: Array) -> tuple[Array, Array]:
        edges, actions = take((policy.edges, policy.actions), layer)
        by_node = scatter_add(jnp.zeros((node_count, model.num_states)), edges, joints)
        action_weights = (1 - slip) * jax.nn.one_hot(actions, action_count) + slip / action_count
        by_action = action_weights.T[..., None] * by_node
        with jax.default_matmul_precision("highest"):
            predicted = jax.vmap(operator.matmul)(by_action, get_layer(model.transitions, layer))
        return einsum("ant,ato->not", predicted, model.emission(layer + 1)), by_action.sum(1)

    joints = jnp.zeros((node_count, model.num_observations, model.num_states))
    joints = joints.at[0].set(model.compute_first_joints())
    return jax.lax.scan(advance_layer, joints, jnp.arange(model.horizon))[1]


def occupancy(model: Model, policy: PolicyGraph, *, slip: float = 0.0) -> Array:
    """`[H, A, S]` the probability of each action and state at each layer, without discount.

    Args:
        slip: The probability that an action is replaced by a uniform one.
    """
    _check_arguments("occupancy", model, policy)
    is_valid = _check_graph(model.replace(basis=None), policy)
    return jnp.where(is_valid, _compute_occupancy(model, policy, slip), jnp.nan)


@jit
def compute_graph_value(model: Model, policy: PolicyGraph, slip: float = 0.0) -> Array:
    """The expected discounted return of a graph, which is differentiable in the model."""
    layers = np.arange(model.horizon)
    rewards = get_layer(clip_rewards(model).rewards, layers)
    weights = model.discount ** layers[:, None, None]
    return jnp.sum(_compute_occupancy(model, policy, slip) * weights * rewards)


def _compute_value(model: Model, policy: Policy) -> Array:
    if isinstance(policy, Uniform):
        edges = jnp.zeros((model.horizon, 1, model.num_observations), jnp.int32)
        # `Uniform` may choose among fewer actions than the model has.
        tables = jax.tree.map(
            lambda leaf: leaf[:, : policy.num_actions],
            {name: getattr(model, name) for name in ("transitions", "emissions", "rewards")},
        )
        return compute_graph_value(model.replace(**tables), PolicyGraph(edges, edges[..., 0]), 1.0)
    if isinstance(policy, Mixture):
        _check_graph(model, policy.policies)
        values = jax.vmap(lambda each: _compute_value(model, each))(policy.policies)
        return jnp.sum(policy.weights * values)
    is_valid = _check_graph(model, policy)
    return jnp.where(is_valid, compute_graph_value(model, cast(PolicyGraph, policy)), jnp.nan)


def value(model: Model, policy: Policy) -> Array:
    """The exact expected discounted return of a `PolicyGraph`, a `Mixture` of them, or `Uniform`.

    >>> from jaxrl_bmdp.pomdp import tiger
    >>> round(float(value(tiger(horizon=3), Uniform(3))), 2)
    -91.0
    """
    _check_arguments("value", model, policy)
    return call_in_sufficient_precision(_compute_value, model, policy)
