"""Finite-state controllers over regions: their values, and their vectors over all states."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxrl_bmdp.pomdp.planning.backup import project_vectors
from jaxrl_bmdp.pomdp.planning.belief_sets import split_rows
from jaxrl_bmdp.pomdp.planning.fixed_point import Deadline, bound_fixed_point
from jaxrl_bmdp.pomdp.planning.regions import Branch, Region, RegionModel

# A branch with more matrix entries than this, over all its nodes, is projected on its own.
_MAX_MERGED_ENTRIES = 2**20


class Nodes(NamedTuple):
    """The N nodes of one region. A controller is a list of these, one for each region.

    Attributes:
        actions: `[N]`.
        edges: `[N, O]` the next node within the target region, for the observations of the action's
            branches in order.
        vectors: `[N, K]`.
    """

    actions: np.ndarray
    edges: np.ndarray
    vectors: np.ndarray


def _iterate_branches(
    region: Region, nodes: Nodes
) -> Iterator[tuple[Branch, np.ndarray, np.ndarray]]:
    """Yields each branch in use, the indices of the nodes that use it, and their edges along it."""
    for action in np.unique(nodes.actions):
        members, first = np.flatnonzero(nodes.actions == action), 0
        for branch in region.branches[action]:
            end = first + len(branch.dynamics.emissions)
            yield branch, members, nodes.edges[members, first:end]
            first = end


def _build_matrix(entries: list[tuple[Any, Any, Any]], shape: tuple[int, int]) -> Any:
    """A `csr_array` from (rows, columns, values) arrays that broadcast within each tuple."""
    if not entries:
        return scipy.sparse.csr_array(shape)
    flattened = ([each.ravel() for each in np.broadcast_arrays(*arrays)] for arrays in entries)
    rows, columns, values = map(np.concatenate, zip(*flattened, strict=True))
    index = rows.astype(np.int32), columns.astype(np.int32)
    return scipy.sparse.csr_array((values, index), shape)


def _make_projection(model: RegionModel, controller: list[Nodes], offsets: np.ndarray) -> Callable:
    """`project_vectors` for all nodes at once, on their vectors concatenated at `offsets`.

    A call for each small branch would be mostly overhead, so those share two sparse matrices: from
    (node, state) to (node, next state), and from there to (next node, next state).
    """
    transitions, emissions, large_branches, row_count = [], [], [], 0
    for region, nodes, offset in zip(model.regions, controller, offsets[:-1], strict=True):
        for (target, dynamics), members, edges in _iterate_branches(region, nodes):
            rows = offset + members[:, None] * len(region.states) + np.arange(len(region.states))
            if len(members) * sum(matrix.size for matrix in dynamics) > _MAX_MERGED_ENTRIES:
                for chunk in split_rows(len(members), dynamics.emissions.size):
                    large_branches.append((rows[chunk], target, dynamics, edges[chunk]))
                continue
            width = dynamics.emissions.shape[1]
            inner = row_count + width * np.arange(len(members))[:, None]
            state, next_state = index = dynamics.transitions.nonzero()
            transitions.append((rows[:, state], inner + next_state, dynamics.transitions[index]))
            symbol, next_state = index = dynamics.emissions.nonzero()
            columns = offsets[target] + edges[:, symbol] * width + next_state
            emissions.append((inner + next_state, columns, dynamics.emissions[index]))
            row_count += width * len(members)
    first = _build_matrix(transitions, (offsets[-1], row_count))
    second = _build_matrix(emissions, (row_count, offsets[-1]))

    def project_values(values: np.ndarray) -> np.ndarray:
        result = first @ (second @ values)
        for rows, target, dynamics, edges in large_branches:
            vectors = values[offsets[target] : offsets[target + 1]]
            result[rows] += project_vectors(
                dynamics, vectors.reshape(-1, dynamics.emissions.shape[1]), edges
            )
        return result

    return project_values


def evaluate_controller(
    model: RegionModel, controller: list[Nodes], tolerance: float, deadline: Deadline
) -> list[Nodes]:
    """Replaces the vectors of `controller` by lower bounds on their nodes' values."""
    offsets = np.cumsum([0, *(nodes.vectors.size for nodes in controller)])
    project_values = _make_projection(model, controller, offsets)
    pairs = zip(model.regions, controller, strict=True)
    rewards = np.concatenate([region.rewards[nodes.actions].ravel() for region, nodes in pairs])
    values, _ = bound_fixed_point(
        lambda values: rewards + model.discount * project_values(values),
        np.concatenate([nodes.vectors.ravel() for nodes in controller]),
        model.discount,
        tolerance,
        deadline,
    )
    return [
        nodes._replace(vectors=vectors.reshape(nodes.vectors.shape))
        for nodes, vectors in zip(controller, np.split(values, offsets[1:-1]), strict=True)
    ]


def _find_reachable_nodes(model: RegionModel, controller: list[Nodes]) -> list[np.ndarray]:
    """For each region, a mask of the nodes that can be reached from the start."""
    is_reachable = [np.zeros(len(nodes.actions), bool) for nodes in controller]
    pending = [(i, (joints @ controller[i].vectors.T).argmax(1)) for i, joints in model.start]
    while pending:
        index, members = pending.pop(0)
        members = np.unique(members[~is_reachable[index][members]])
        is_reachable[index][members] = True
        nodes = Nodes(*(field[members] for field in controller[index]))
        branches = _iterate_branches(model.regions[index], nodes)
        pending += [(branch.target, edges) for branch, _, edges in branches]
    return is_reachable


def extract_vectors(model: RegionModel, controller: list[Nodes]) -> tuple[np.ndarray, np.ndarray]:
    """The `[N, S]` vectors and `[N]` actions of the reachable nodes.

    Outside its region a vector holds a lower bound on every return, so it is valid for any belief.
    """
    masks = _find_reachable_nodes(model, controller)
    actions = np.concatenate(
        [nodes.actions[mask] for nodes, mask in zip(controller, masks, strict=True)]
    )
    min_return = model.rewards.min() / (1 - model.discount)
    min_value = np.floor(min(min_return, *(nodes.vectors.min() for nodes in controller)))
    vectors, first = np.full((len(actions), model.rewards.shape[1]), min_value), 0
    for region, nodes, mask in zip(model.regions, controller, masks, strict=True):
        vectors[first : first + mask.sum(), region.states] = nodes.vectors[mask]
        first += mask.sum()
    return vectors, actions
