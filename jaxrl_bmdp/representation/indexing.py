"""Hashes, and an index that assigns consecutive ids to 64-bit keys inside a compiled program."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.trees import make_full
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
    """Assigns ids from 0 to keys of two int32 words, in the order of their first insertion.

    Attributes:
        keys: `[capacity, 2]` the key of each id, and `ABSENT` past `size`.
        order: `[capacity]` the ids, sorted by key.
        size: The number of keys, which is less than the capacity.

    >>> index, _, fits = KeyIndex.create(4).insert(jnp.array([[7, 1], [2, 9], [7, 1]]), True)
    >>> index.find(jnp.array([[7, 1], [2, 9], [2, 8]])).tolist(), bool(fits)
    ([0, 1, -1], True)
    """

    keys: Array
    order: Array
    size: Array

    @classmethod
    def create(cls, capacity: int) -> KeyIndex:
        """An empty index."""
        keys, order = (
            make_full(shape, ABSENT, jnp.int32) for shape in ((capacity, 2), (capacity,))
        )
        return cls(keys, order, make_full((), 0, jnp.int32))

    @property
    def capacity(self) -> int:
        return self.order.shape[-1]

    def _search(self, keys: Array) -> Array:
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
        return jnp.where(found, ids, ABSENT)

    def find(self, keys: Array) -> Array:
        """The id of each of `[..., 2]` keys, or `ABSENT`."""
        return jax.tree.map(jnp.asarray, self)._search(keys)

    def insert(self, keys: Array, mask: ArrayLike) -> tuple[KeyIndex, Array, Array]:
        """Adds the `[..., 2]` keys where `mask` is set, unless they exceed the capacity.

        Returns:
            The index, which is unchanged if the keys do not fit, the ids of the keys where `mask`
            is set, and whether they fit.
        """
        ids, rows = self._search(keys), keys.reshape(-1, 2).astype(jnp.int32)
        mask = jnp.broadcast_to(mask, ids.shape).ravel()
        flat_indices = jnp.arange(mask.size, dtype=jnp.int32)

        def find_missing(ids: Array) -> Array:
            return jnp.where(mask & (ids == ABSENT), flat_indices, mask.size).min()

        def add_key(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            stored, size, ids, row = carry
            ids = jnp.where((rows[:, 0] == rows[row, 0]) & (rows[:, 1] == rows[row, 1]), size, ids)
            stored = jax.lax.dynamic_update_index_in_dim(stored, rows[row], size, 0)
            return stored, size + 1, ids, find_missing(ids)

        # New keys are rare, and this loop compiles to a fifth of the kernels of a parallel merge.
        first: tuple[Array, ...] = (self.keys, self.size, ids.ravel(), find_missing(ids.ravel()))
        stored, size, new_ids, _ = jax.lax.while_loop(
            lambda carry: (carry[3] < mask.size) & (carry[1] < self.capacity), add_key, first
        )
        fits = size < self.capacity

        def sort_keys() -> tuple[KeyIndex, Array]:
            return self._create_sorted(stored, jnp.arange(self.capacity) < size)[0], new_ids

        index, new_ids = jax.lax.cond(
            fits & (size > self.size), sort_keys, lambda: (self, first[2])
        )
        return index, new_ids.reshape(ids.shape), fits

    def _create_sorted(self, keys: Array, mask: Array) -> tuple[KeyIndex, Array]:
        """The index of `keys` that has the ids where `mask` is set, and the keys in its order."""
        ids = jnp.where(mask, jnp.arange(self.capacity, dtype=jnp.int32), ABSENT)
        _, *words, order = jax.lax.sort((~mask, *keys.T, ids), num_keys=3)
        return KeyIndex(keys, order, mask.sum(dtype=jnp.int32)), jnp.stack(words, axis=1)

    def select(self, mask: Array) -> tuple[KeyIndex, Array]:
        """The index of the ids where `[capacity]` `mask` is set, and the old id of each new one."""
        index, keys = self._create_sorted(self.keys, mask)
        ids = jnp.where(index.order == ABSENT, ABSENT, jnp.arange(self.capacity, dtype=jnp.int32))
        return KeyIndex(
            jnp.where(ids[:, None] == ABSENT, ABSENT, keys), ids, index.size
        ), index.order
