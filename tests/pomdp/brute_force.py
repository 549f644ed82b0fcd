"""Random models, and exact answers about them by enumeration."""

import itertools

import jax
import numpy as np
import scipy.sparse

from jaxrl_bmdp import pomdp
from jaxrl_bmdp.pomdp.matrices import pack_matrices


def make_random_model(
    seed, horizon=3, states=3, actions=2, symbols=2, concentration=0.7, discount=1.0
):
    """A model in which everything depends on the action, and on the step if there is a horizon."""
    rng, layers = np.random.default_rng(seed), horizon or 1

    def sample_rows(*shape):
        return rng.dirichlet(np.full(shape[-1], concentration), shape[:-1])

    return pomdp.make_model(
        start=sample_rows(states),
        transitions=sample_rows(layers, actions, states, states),
        emissions=sample_rows(layers, actions, states, symbols),
        first_emissions=sample_rows(states, symbols),
        rewards=rng.normal(size=(layers, actions, states)),
        horizon=horizon,
        discount=discount,
    )


def make_ring_model(seed, positions=24, discount=0.3):
    """A hidden bit, and a position on a ring that the two actions change deterministically."""
    rng, bit_model = np.random.default_rng(seed), make_random_model(seed, 1, states=2)
    shifts = [np.roll(np.eye(positions), shift, axis=1) for shift in (1, -1)]
    return pomdp.make_model(
        start=np.kron(np.eye(positions)[0], bit_model.start),
        transitions=[np.kron(*pair) for pair in zip(shifts, bit_model.transitions[0], strict=True)],
        emissions=rng.dirichlet([0.5, 0.5], (2, 2 * positions)),
        rewards=rng.normal(size=(2, 2 * positions)),
        discount=discount,
    )


def make_sparse_copy(model):
    """The same model, with its transitions stored as `SparseMatrices` whatever its size."""
    transitions = pack_matrices(scipy.sparse.coo_array(model.transitions), max_dense_entries=0)
    assert isinstance(transitions, pomdp.SparseMatrices)
    return model.replace(transitions=transitions)


def compute_joint(model, observations, actions):
    """`[S]` the probability of the observations and of the last state, summed over every path."""
    joint = np.zeros(model.num_states)
    for path in itertools.product(range(model.num_states), repeat=len(observations)):
        probability = model.start[path[0]] * model.first_emissions[path[0], observations[0]]
        for layer, action in enumerate(actions):
            probability *= model.transitions[layer, action, path[layer], path[layer + 1]]
            probability *= model.emissions[layer, action, path[layer + 1], observations[layer + 1]]
        joint[path[-1]] += probability
    return joint


def compute_history_value(model, list_actions, observations=(), actions=()):
    """The best return over all histories, with the actions that `list_actions` allows for each."""
    total, layer = 0.0, len(actions)
    if layer < model.horizon:
        for obs in range(model.num_observations):
            history = (*observations, obs)
            joint = compute_joint(model, history, actions)
            total += max(
                model.discount**layer * joint @ model.rewards[layer, action]
                + compute_history_value(model, list_actions, history, (*actions, action))
                for action in list_actions(history, actions)
            )
    return total


def compute_optimal_value(model):
    return compute_history_value(model, lambda *_: range(model.num_actions))


def compute_graph_value(model, graph):
    graph = jax.tree.map(np.asarray, graph)

    def list_actions(observations, _):
        node = 0
        for layer, obs in enumerate(observations):
            node = graph.edges[layer, node, obs]
        return [graph.actions[layer, node]]

    return compute_history_value(model, list_actions)


def compute_stationary_value(model, depth, policy=None):
    """Expectimax over `depth` steps of a stationary model, or the value of a `BeliefPolicy`."""
    transitions, emissions = np.asarray(model.transitions)[0], np.asarray(model.emissions)[0]

    def compute_values(joints, depth):
        q_values = joints @ model.rewards[0].T
        if depth > 1:
            successors = (joints @ transitions).swapaxes(0, 1)[:, :, None] * emissions.mT
            values = compute_values(successors.reshape(-1, model.num_states), depth - 1)
            q_values += model.discount * values.reshape(successors.shape[:3]).sum(-1)
        if policy is None:
            return q_values.max(1)
        vectors, actions = np.asarray(policy.vectors[0]), np.asarray(policy.actions[0])
        return q_values[np.arange(len(joints)), actions[(joints @ vectors.T).argmax(1)]]

    return compute_values(model.start * model.first_emissions.T, depth).sum()
