"""Covers the states with regions, so that every reachable belief is supported on one region.

A belief or an alpha vector then needs an entry only for each state of its region, and is compared
only with the others of that region. Where part of the state is observed or deterministic, such as
a robot's own position, regions are far smaller than the state space.
"""

import collections
import functools
import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from jaxrl_bmdp.pomdp.matrices import HostMatrix, get_host_matrix
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.planning.backup import Dynamics
from jaxrl_bmdp.pomdp.planning.fixed_point import NO_DEADLINE, Deadline

_MAX_DENSE_TRANSITIONS = 2**12
_MAX_DENSE_EMISSIONS = 2**26
# A region of at most this many states takes any support that it contains. Smaller regions would
# cost more in overhead than they save in arithmetic.
_SMALL_REGION_SIZE = 32
# The search for regions gives up when the overhead of its branches, each worth this many entries
# of a dense backup, exceeds that backup, or when it has expanded each state this many times.
_BRANCH_OVERHEAD = 16
_MAX_EXPANSIONS_PER_STATE = 8


class Branch(NamedTuple):
    """The observations of one action that lead to the region with index `target`."""

    target: int
    dynamics: Dynamics


class Region(NamedTuple):
    """K states, their `[A, K]` rewards, and the branches of each action."""

    states: np.ndarray
    rewards: np.ndarray
    branches: list[list[Branch]]


class RegionModel(NamedTuple):
    """A stationary model as regions.

    Attributes:
        start: For each region that a first observation leads to, its index and the `[O, K]`
            probability of each such observation and state.
        transitions, emissions: One `csr_array` for each action, over all states.
        rewards: `[A, S]`.
    """

    regions: list[Region]
    start: list[tuple[int, np.ndarray]]
    transitions: list[HostMatrix]
    emissions: list[HostMatrix]
    rewards: np.ndarray
    discount: float


def _iterate_supports(states: np.ndarray, emissions: HostMatrix) -> Iterator[tuple[int, set[int]]]:
    """Each observation that one of `states` can emit, with the subset of those that can."""
    columns = emissions[states].tocsc()
    for symbol in np.flatnonzero(np.diff(columns.indptr)):
        rows = columns.indices[columns.indptr[symbol] : columns.indptr[symbol + 1]]
        yield int(symbol), set(states[rows].tolist())


class _RegionSearch:
    """Grows a list of state sets until it is closed under every action and observation."""

    def __init__(self) -> None:
        self.sets: list[set[int]] = []
        self._sets_by_state: dict[int, list[int]] = collections.defaultdict(list)
        self._queue: list[tuple[int, int]] = []

    def pack_small_supports(self, emissions: list[HostMatrix]) -> None:
        """Adds sets for the observations that few states emit, several observations to a set."""
        for matrix in emissions:
            for _, support in _iterate_supports(np.arange(matrix.shape[0]), matrix):
                if len(support) > _SMALL_REGION_SIZE:
                    continue
                candidates = [i for i, _ in self._count_overlaps(support).most_common(1)]
                for index in (*candidates, *range(len(self.sets))[-1:]):
                    if len(self.sets[index] | support) <= _SMALL_REGION_SIZE:
                        break
                else:
                    index = self._add_set()
                self._extend_set(index, support)

    def _count_overlaps(self, support: set[int]) -> collections.Counter[int]:
        return collections.Counter(i for state in support for i in self._sets_by_state[state])

    def _add_set(self) -> int:
        self.sets.append(set())
        return len(self.sets) - 1

    def _extend_set(self, index: int, support: set[int]) -> None:
        if added_states := support - self.sets[index]:
            self.sets[index] |= added_states
            heapq.heappush(self._queue, (-len(self.sets[index]), index))
            for state in added_states:
                self._sets_by_state[state].append(index)

    def _assign_support(self, support: set[int]) -> int:
        """Returns the index of a set that contains `support`, after extending or adding one."""
        candidates = []
        for index, overlap in self._count_overlaps(support).items():
            union = len(self.sets[index]) + len(support) - overlap
            if union <= 2 * overlap or (overlap == len(support) and union <= _SMALL_REGION_SIZE):
                candidates.append((-overlap, union, index))
        index = min(candidates)[-1] if candidates else self._add_set()
        self._extend_set(index, support)
        return index

    def assign_symbols(self, states: np.ndarray, emissions: HostMatrix) -> dict[int, list[int]]:
        """Groups the observations that `states` can emit by the set that they lead to."""
        symbols = collections.defaultdict(list)
        for symbol, support in _iterate_supports(states, emissions):
            symbols[self._assign_support(support)].append(symbol)
        return symbols

    def pop_sets(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each new or extended set, largest first, so that subsets are not added."""
        while self._queue:
            negative_size, index = heapq.heappop(self._queue)
            if -negative_size == len(self.sets[index]):
                yield index, np.array(sorted(self.sets[index]))


class _Decomposition(NamedTuple):
    """Each region's states, and observations by target: at the start, and by region and action."""

    states: list[np.ndarray]
    first_symbols: dict[int, list[int]]
    symbols: dict[int, list[dict[int, list[int]]]]


def _decompose_states(
    model: RegionModel, start: np.ndarray, first_emissions: HostMatrix, deadline: Deadline
) -> _Decomposition:
    """Finds small regions, or else returns the single region of all states."""
    search, symbols = _RegionSearch(), {}
    search.pack_small_supports(model.emissions)
    first_symbols = search.assign_symbols(np.flatnonzero(start), first_emissions)
    branch_budget = model.rewards.size * first_emissions.shape[1] / _BRANCH_OVERHEAD
    state_budget = _MAX_EXPANSIONS_PER_STATE * len(start)
    for index, states in search.pop_sets():
        symbols[index] = [
            search.assign_symbols(np.unique(transitions[states].indices), emissions)
            for transitions, emissions in zip(model.transitions, model.emissions, strict=True)
        ]
        branch_budget -= sum(map(len, symbols[index]))
        state_budget -= len(states)
        if min(branch_budget, state_budget) < 0 or deadline.has_passed():
            first_symbols, *later_symbols = (
                {0: np.unique(each.indices).tolist()}
                for each in (first_emissions, *model.emissions)
            )
            return _Decomposition([np.arange(len(start))], first_symbols, {0: later_symbols})
    return _Decomposition([np.array(sorted(each)) for each in search.sets], first_symbols, symbols)


def _restrict_emissions(emissions: HostMatrix, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The O observations that the K `states` can emit, and their `[O, K]` probabilities."""
    rows = emissions[states]
    symbols = np.unique(rows.indices)
    if len(states) * len(symbols) > _MAX_DENSE_EMISSIONS:
        raise ValueError(
            f"beliefs range over {len(states):,} states and {len(symbols):,} observations, "
            f"and plan accepts a product of at most {_MAX_DENSE_EMISSIONS:,}"
        )
    return symbols, rows[:, symbols].T.toarray(order="C")


def _restrict_transitions(rows: scipy.sparse.coo_array, states: np.ndarray) -> HostMatrix:
    """The columns `states` of `rows`. SciPy's indexing is too slow for many small regions."""
    columns = np.minimum(np.searchsorted(states, rows.col), len(states) - 1)
    is_kept, shape = states[columns] == rows.col, (rows.shape[0], len(states))
    index, values = (rows.row[is_kept], columns[is_kept]), rows.data[is_kept]
    if shape[0] * shape[1] > max(_MAX_DENSE_TRANSITIONS, 8 * len(values)):
        return scipy.sparse.csr_array((values, index), shape)
    matrix = np.zeros(shape)
    matrix[index] = values
    return matrix


def make_region_model(model: Model, deadline: Deadline = NO_DEADLINE) -> RegionModel:
    """Converts a concrete stationary `model` with integer observations.

    Args:
        deadline: When to give up the search for small regions.
    """
    transitions, emissions = (
        [scipy.sparse.csr_array(get_host_matrix(table, 0, a)) for a in range(model.num_actions)]
        for table in (model.transitions, model.emissions)
    )
    first_emissions = scipy.sparse.csr_array(get_host_matrix(model.first_emissions))
    start, rewards = get_host_matrix(model.start), np.asarray(model.rewards, np.float64)[0]
    result = RegionModel([], [], transitions, emissions, rewards, model.discount)
    decomposition = _decompose_states(result, start, first_emissions, deadline)

    @functools.cache
    def get_emissions(action: int, target: int) -> tuple[np.ndarray, np.ndarray]:
        return _restrict_emissions(emissions[action], decomposition.states[target])

    def make_branches(index: int, action: int) -> Iterator[Branch]:
        rows = transitions[action][decomposition.states[index]].tocoo()
        for target, symbols in decomposition.symbols[index][action].items():
            all_symbols, matrix = get_emissions(action, target)
            restricted = _restrict_transitions(rows, decomposition.states[target])
            yield Branch(target, Dynamics(restricted, matrix[all_symbols.searchsorted(symbols)]))

    for index, states in enumerate(decomposition.states):
        branches = [list(make_branches(index, action)) for action in range(model.num_actions)]
        result.regions.append(Region(states, rewards[:, states], branches))
    for target, symbols in decomposition.first_symbols.items():
        states = decomposition.states[target]
        all_symbols, matrix = _restrict_emissions(first_emissions, states)
        joints = start[states] * matrix[all_symbols.searchsorted(symbols)]
        result.start.append((target, joints[joints.any(1)]))
    return result
