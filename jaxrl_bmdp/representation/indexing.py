"""Hashes, and an index that assigns consecutive ids to 64-bit keys inside a compiled program."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp.io.tags import stored

ABSENT = -1
"""The id of a key that is not in an index. It selects the last row of a table, which stays zero."""

_MIX_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))


def mix_bits(words: ArrayLike) -> Array:
    """A bijection of 32-bit words in which every input bit affects every output bit."""
    mixed = jnp.asarray(words).astype(jnp.uint32)
    for shift, multiplier in _MIX_ROUNDS:
        mixed = (mixed ^ (mixed >> shift)) * np.uint32(multiplier)
    return mixed


def hash_integers(*columns: ArrayLike) -> Array:
    """One uint32 hash for each element of the broadcast integer `columns`."""
    state = jnp.uint32(len(columns))
    for column in columns:
        state = mix_bits(state * np.uint32(0x9E3779B1) + mix_bits(column))
    return state


def get_buckets(hashes: Array, size: int) -> Array:
    """The int32 index of each of the uint32 `hashes` in a table of `size` buckets."""
    # A CPU does not vectorize the hash function once it is fused into a gather.
    return jax.lax.optimization_barrier(jnp.int32(hashes % size))


def hash_array(array: Array) -> Array:
    """`[2]` the 64-bit hash of the values of one array, as int32 words."""
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = jnp.where(array == 0, 0, array)  # -0.0 equals 0.0, but has other bits.
    if array.dtype != bool:
        array = jax.lax.bitcast_convert_type(array, f"uint{8 * min(array.dtype.itemsize, 4)}")
    salts = hash_integers(np.arange(2)[:, None], jnp.arange(array.size))
    return mix_bits(mix_bits(array.ravel()) + salts).sum(1, dtype=jnp.uint32).view(jnp.int32)


@stored("representation.key_index")
class KeyIndex(struct.PyTreeNode):
    """Assigns ids from 0 to keys of two int32 words. Ids do not depend on the capacity.

    Attributes:
        keys: `[capacity, 2]` the key of each id, and `ABSENT` past `size`.
        order: `[capacity]` the ids, sorted by key.
        size: The number of keys, which is less than the capacity.

    >>> index, _, fits = KeyIndex.create(4).insert(jnp.array([[7, 1], [2, 9], [7, 1]]), True)
    >>> index.find(jnp.array([[7, 1], [2, 9], [2, 8]])).tolist(), bool(fits)
    ([1, 0, -1], True)
    """

    keys: Array
    order: Array
    size: Array

    @classmethod
    def create(cls, capacity: int) -> KeyIndex:
        """An empty index."""
        keys = jnp.full((capacity, 2), ABSENT, jnp.int32)
        return cls(keys, keys[:, 0], jnp.zeros((), jnp.int32))

    @property
    def capacity(self) -> int:
        return self.order.shape[-1]

    def _search(self, keys: Array) -> tuple[Array, Array]:
        """For each key, the number of smaller keys in the index, and its id."""

        def bisect(level: Array, position: Array) -> Array:
            candidate = position + (1 << (depth - 1 - level)).astype(jnp.int32)
            stored = self.keys[self.order[candidate - 1]]
            less, equal = stored < keys, stored == keys
            smaller = less[..., 0] | (equal[..., 0] & less[..., 1])
            return jnp.where(smaller & (candidate <= self.size), candidate, position)

        depth = (self.capacity - 1).bit_length()
        position = jax.lax.fori_loop(0, depth, bisect, jnp.zeros_like(keys[..., 0], jnp.int32))
        ids = self.order[position]
        found = (position < self.size) & (self.keys[ids] == keys).all(-1)
        return position, jnp.where(found, ids, ABSENT)

    def find(self, keys: Array) -> Array:
        """The id of each of `[..., 2]` keys, or `ABSENT`."""
        return jax.tree.map(jnp.asarray, self)._search(keys)[1]

    def insert(self, keys: Array, mask: ArrayLike) -> tuple[KeyIndex, Array, Array]:
        """Adds the `[..., 2]` keys where `mask` is set, unless they exceed the capacity.

        Returns:
            The index, which is unchanged if the keys do not fit, the ids of the keys where `mask`
            is set, and whether they fit.
        """
        positions, ids = self._search(keys)
        is_missing = (ids == ABSENT) & mask

        def add_missing() -> tuple[KeyIndex, Array, Array]:
            index, new_ids, fits = self._merge(
                keys.reshape(-1, 2), positions.ravel(), is_missing.ravel()
            )
            return index, jnp.where(is_missing & fits, new_ids.reshape(ids.shape), ids), fits

        return jax.lax.cond(is_missing.any(), add_missing, lambda: (self, ids, jnp.bool(True)))

    def _merge(self, keys: Array, positions: Array, mask: Array) -> tuple[KeyIndex, Array, Array]:
        """Like `insert`, for `[n, 2]` missing keys and their `positions` from `_search`."""
        rows = jnp.arange(len(keys), dtype=jnp.int32)
        skipped, *words, rows = jax.lax.sort((~mask, *keys.T.astype("i4"), rows), num_keys=3)
        keys, positions = jnp.stack(words, axis=1), positions[rows]
        is_new = ~skipped & ((keys != jnp.roll(keys, 1, axis=0)).any(1) | (rows == rows[0]))
        ranks = jnp.cumsum(is_new, dtype=jnp.int32) - 1
        ids, end = self.size + ranks, self.capacity
        fits = ids[-1] + 1 < end
        is_new &= fits

        # Merges two sorted sequences. Writes at index `capacity` are dropped.
        shifts = jnp.cumsum(jnp.zeros_like(self.order).at[positions].add(is_new), dtype=jnp.int32)
        order = self.order.at[jnp.arange(end) + shifts].set(self.order, mode="drop")
        order = order.at[jnp.where(is_new, positions + ranks, end)].set(ids, mode="drop")
        stored = self.keys.at[jnp.where(is_new, ids, end)].set(keys, mode="drop")
        return KeyIndex(stored, order, self.size + shifts[-1]), ids.at[rows].set(ids), fits

    def select(self, mask: Array) -> tuple[KeyIndex, Array]:
        """The index of the ids where `[capacity]` `mask` is set, and the old id of each new one."""
        ids = jnp.arange(self.capacity, dtype=jnp.int32)
        skipped, *words, sources = jax.lax.sort((~mask, *self.keys.T, ids), num_keys=3)
        order, sources, *words = (jnp.where(skipped, ABSENT, x) for x in (ids, sources, *words))
        return KeyIndex(jnp.stack(words, axis=1), order, mask.sum(dtype=jnp.int32)), sources
