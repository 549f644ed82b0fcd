"""Exact finite-horizon planning over every reachable belief, on the host in double precision."""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxrl_bmdp.pomdp.matrices import HostMatrix, get_host_matrix, to_numpy
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.planning.fixed_point import Deadline
from jaxrl_bmdp.pomdp.policies import PolicyGraph

# Beliefs are merged if every entry agrees except in this many of the 53 bits of its mantissa. The
# criterion is relative because a probability of any size matters under a large enough reward.
_IGNORED_BITS = 9
_MAX_ENTRIES = 2**25


class _Layer(NamedTuple):
    """The B distinct beliefs of a layer, reached from the B' of the layer before.

    Attributes:
        probabilities: `[B', A, O]` the probability of each observation.
        children: `[B', A, O]` the index of the belief that it leads to.
        rewards: `[B, A]`.
    """

    probabilities: np.ndarray
    children: np.ndarray
    rewards: np.ndarray


def _merge_beliefs(beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of `beliefs`, and the index of each row among them."""
    bits = np.ascontiguousarray(beliefs).view(np.int64)
    rounded = (bits + 2 ** (_IGNORED_BITS - 1)) >> _IGNORED_BITS
    unique = np.unique_all(rounded.view(f"V{rounded[0].nbytes}").ravel())
    return beliefs[unique.indices], unique.inverse_indices


def _condition_on_observations(
    priors: list[np.ndarray], emissions: list[HostMatrix], max_beliefs: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Applies Bayes' rule to each action's `[B', S]` priors, unless that exceeds `max_beliefs`.

    Returns:
        The `probabilities` and `children` of a `_Layer`, and its `[B, S]` beliefs.
    """
    probabilities = np.stack([prior @ each for prior, each in zip(priors, emissions, strict=True)])
    if np.count_nonzero(probabilities) > min(max_beliefs, _MAX_ENTRIES // priors[0].shape[1]):
        return None
    posteriors = []
    for prior, emission, probability in zip(priors, emissions, probabilities, strict=True):
        parent, symbol = np.nonzero(probability)
        joints = prior[parent] * to_numpy(emission.T[symbol])
        posteriors.append(joints / probability[parent, symbol, None])
    children = np.zeros(probabilities.shape, np.int32)
    beliefs, children[probabilities > 0] = _merge_beliefs(np.concatenate(posteriors))
    return probabilities.swapaxes(0, 1), children.swapaxes(0, 1), beliefs


def _build_tree(model: Model, max_beliefs: int, deadline: Deadline) -> list[_Layer] | None:
    @functools.lru_cache(maxsize=2)
    def get_matrices(name: str, index: int) -> list[HostMatrix]:
        return [get_host_matrix(getattr(model, name), index, a) for a in range(model.num_actions)]

    tree, entry_count, rewards = [], 0, np.asarray(model.rewards, np.float64)
    priors = [get_host_matrix(model.start)[None]]
    emissions = [get_host_matrix(model.first_emissions)]
    for layer in range(model.horizon):
        successors = _condition_on_observations(priors, emissions, max_beliefs)
        if successors is None or deadline.has_passed():
            return None
        probabilities, children, beliefs = successors
        tree.append(_Layer(probabilities, children, beliefs @ rewards[layer % len(rewards)].T))
        if layer + 1 < model.horizon:
            pair_count = len(beliefs) * model.num_actions
            entry_count += pair_count * model.num_observations
            if max(entry_count, pair_count * model.num_states) > _MAX_ENTRIES:
                return None
            transitions = get_matrices("transitions", layer % len(model.transitions))
            priors = [beliefs @ matrix for matrix in transitions]
            emissions = get_matrices("emissions", layer % len(model.emissions))
    return tree


def _extract_graph(tree: list[_Layer], best_actions: list[np.ndarray]) -> PolicyGraph:
    """Keeps the beliefs that `best_actions` reach, as the nodes of a graph."""
    layers = []
    nodes = actions = np.zeros(1, int)
    for layer, layer_actions in zip(tree, best_actions, strict=True):
        nodes, edges = np.unique_inverse(layer.children[nodes, actions])
        actions = layer_actions[nodes]
        layers.append((edges, actions))
    width = max(len(actions) for _, actions in layers)
    all_edges: Any = np.zeros((len(layers), width, tree[0].children.shape[-1]), np.int32)
    all_actions: Any = np.zeros((len(layers), width), np.int32)
    for index, (edges, actions) in enumerate(layers):
        all_edges[index, : len(edges)], all_actions[index, : len(actions)] = edges, actions
    return PolicyGraph(all_edges, all_actions)


def search_belief_tree(
    model: Model, max_beliefs: int, deadline: Deadline
) -> tuple[PolicyGraph, np.float64] | None:
    """An optimal policy and its value, or `None` if the search exceeds its limits."""
    if (tree := _build_tree(model, max_beliefs, deadline)) is None:
        return None
    best_actions, next_values = [], np.zeros((1, 1))
    for layer in reversed(tree):
        q_values = layer.rewards + model.discount * next_values
        best_actions.append(q_values.argmax(-1))
        next_values = (layer.probabilities * q_values.max(-1)[layer.children]).sum(-1)
    return _extract_graph(tree, best_actions[::-1]), next_values[0, 0]
