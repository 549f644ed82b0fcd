"""Resolves the overlapping assignments of a `.pomdp` file, without expanding what is not needed."""

import array
import functools
import math
from typing import Any

import numpy as np
import scipy.sparse

WILDCARD = -1
MAX_ENTRIES = 2**25
MAX_REWARD_TERMS = 2**28
_TERMS_PER_CHUNK = 2**22


class SizeLimitError(ValueError):
    """A table that needs more entries than the reader accepts."""


def _check_count(count: float, limit: int, description: str) -> None:
    if count > limit:
        raise SizeLimitError(f"{description} {count:,.0f} entries, and the limit is {limit:,}")


class Assignments:
    """The statements that assign to one table, as records in file order.

    A record has an index or `WILDCARD` for each axis, a value, and the position of its token.
    Record 0 assigns the default, 0, to every entry. Add all records before the first query.
    """

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.name, self.shape = name, shape
        self._indices = array.array("i", [WILDCARD] * len(shape))
        self.values, self.positions = array.array("d", [0]), array.array("i", [0])

    def add_record(self, index: tuple[int, ...], value: float, position: int) -> None:
        """Assigns `value` to the entries that `index` matches."""
        self._indices.extend(index)
        self.values.append(value)
        self.positions.append(position)

    def add_records(self, index: tuple[Any, ...], values: np.ndarray, position: int) -> None:
        """Like `add_record` for each of `values`. Elements of `index` may be arrays."""
        _check_count(len(self.values) + len(values), MAX_ENTRIES, f"'{self.name}:' assigns")
        indices = np.stack(np.broadcast_arrays(*index), axis=1, dtype=np.intc)
        self._indices.frombytes(indices.tobytes())
        self.values.frombytes(values.tobytes())
        self.positions.extend([position] * len(values))

    @functools.cached_property
    def indices(self) -> np.ndarray:
        """`[records, axes]` the index of each record."""
        return np.reshape(self._indices, (-1, len(self.shape))).astype(np.int64)

    def _encode_index(self, index: Any, axes: np.ndarray) -> Any:
        """One integer key for the components of `index` along `axes`."""
        return sum((index[axis] * np.int64(math.prod(self.shape[axis + 1 :])) for axis in axes), 0)

    @functools.cached_property
    def _groups(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each pattern of wildcards: the other axes, sorted keys and each key's last record."""
        patterns = (self.indices != WILDCARD) @ 2 ** np.arange(len(self.shape))
        groups = []
        for pattern in np.unique(patterns):
            records = np.flatnonzero(patterns == pattern)[::-1]
            axes = np.flatnonzero(self.indices[records[0]] != WILDCARD)
            keys = 0 * records + self._encode_index(self.indices[records].T, axes)
            keys, last = np.unique(keys, return_index=True)
            groups.append((axes, keys, records[last]))
        return groups

    def find_records(self, *index: Any) -> np.ndarray:
        """The last record that matches each entry. The arrays of `index` are broadcast."""
        latest: Any = 0
        for axes, keys, records in self._groups:
            queries = self._encode_index(index, axes)
            candidates = np.minimum(np.searchsorted(keys, queries), len(keys) - 1)
            latest = np.maximum(latest, records[candidates] * (keys[candidates] == queries))
        return np.broadcast_to(latest, np.broadcast(*index).shape)

    def get_values(self, *index: Any) -> np.ndarray:
        """The final value of each entry."""
        return np.asarray(self.values)[self.find_records(*index)]

    def get_representatives(self, axis: int) -> np.ndarray:
        """Maps each index of `axis` to itself if a record names it, or else to one shared index."""
        is_named = np.isin(np.arange(self.shape[axis]), self.indices[:, axis])
        return np.where(is_named, np.arange(self.shape[axis]), is_named.argmin())

    def list_entries(self) -> tuple[np.ndarray, ...]:
        """An index of all entries that may be non-zero: coordinates, or an open grid if dense."""
        values, size = np.asarray(self.values), math.prod(self.shape)
        expansions = []
        for axes, keys, records in self._groups:
            # An explicit zero is listed, since it may be a small probability that was rounded.
            keys = keys[(values[records] != 0) | (len(axes) == len(self.shape))]
            expansions.append((axes, keys, size // math.prod(self.shape[axis] for axis in axes)))
        count = sum(len(keys) * width for _, keys, width in expansions)
        _check_count(min(count, size), MAX_ENTRIES, f"'{self.name}:' assigns")
        if size <= min(4 * count, MAX_ENTRIES):
            return np.indices(self.shape, sparse=True)
        entries = [np.zeros(0, np.int64)]
        for axes, keys, _ in expansions:
            if len(keys):
                wildcard_axes = np.setdiff1d(np.arange(len(self.shape)), axes)
                offsets = self._encode_index(np.indices(self.shape, sparse=True), wildcard_axes)
                entries.append(np.add.outer(keys, offsets).ravel())
        return np.unravel_index(np.unique_counts(np.concatenate(entries)).values, self.shape)

    def gather_rows(self, record_values: np.ndarray) -> Any:
        """The `[A * S, C]` matrix, dense or sparse, of each entry's item of `record_values`."""
        index = self.list_entries()
        values = record_values[self.find_records(*index)]
        if values.ndim > 1:
            return values.reshape(-1, self.shape[-1])
        table = scipy.sparse.coo_array((values, index), self.shape)
        table.eliminate_zeros()
        return table.reshape((-1, self.shape[-1])).tocsr()


def compute_expected_rewards(rewards: Assignments, transitions: Any, emissions: Any) -> np.ndarray:
    """`[A, S]` the mean of `rewards[a, s, s', o]`, under `[A * S, ...]` host matrices."""
    action_count, state_count, _, symbol_count = rewards.shape
    if (rewards.indices[:, 2:] == WILDCARD).all():
        return rewards.get_values(*np.indices((action_count, state_count), sparse=True), 0, 0)
    transitions = scipy.sparse.coo_array(transitions)
    action, state = np.divmod(transitions.row, state_count)
    if (rewards.indices[:, 3] == WILDCARD).all():
        means = rewards.get_values(action, state, transitions.col, 0)
    else:
        # Indices that no statement distinguishes have equal rewards, so one represents them all.
        index = np.arange(symbol_count), rewards.get_representatives(3)
        merge = scipy.sparse.csr_array((np.ones(symbol_count), index), (symbol_count,) * 2)
        triples = action, rewards.get_representatives(1)[state], transitions.col
        keys, inverse = np.unique_inverse(np.ravel_multi_index(triples, rewards.shape[:3]))
        means = _average_over_symbols(rewards, keys, scipy.sparse.csr_array(emissions) @ merge)
        means = means[inverse]
    return np.bincount(transitions.row, transitions.data * means).reshape(action_count, -1)


def _average_over_symbols(rewards: Assignments, keys: np.ndarray, emissions: Any) -> np.ndarray:
    """The mean reward of each (action, state, next state) whose flat index is in `keys`."""
    action, state, next_state = np.unravel_index(keys, rewards.shape[:3])
    rows = action * rewards.shape[1] + next_state
    term_count = np.diff(emissions.indptr)[rows].sum()
    _check_count(term_count, MAX_REWARD_TERMS, "the expected rewards depend on")
    means = np.zeros(len(keys))
    for chunk in np.array_split(np.arange(len(keys)), term_count // _TERMS_PER_CHUNK + 1):
        terms = emissions[rows[chunk]].tocoo()
        triple = chunk[terms.row]
        values = rewards.get_values(action[triple], state[triple], next_state[triple], terms.col)
        means[chunk] = np.bincount(terms.row, terms.data * values)
    return means
