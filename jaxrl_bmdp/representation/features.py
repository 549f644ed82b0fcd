"""The features of a partly filled buffer of episodes, and sums over them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp._utils.trees import PyTree
from jaxrl_bmdp.representation.indexing import get_buckets

CHUNK_SIZE = 64
"""Episodes are processed in chunks of this size, so time follows the filled part of a buffer."""

_BUCKETS_PER_KEY, _MIN_BUCKETS = 4, 2**20
_ROUNDING = 1e-3


def multiply(left: Array, right: Array) -> Array:
    """The matrix product, at full precision on every device."""
    return jnp.matmul(left, right, precision="highest")


def _slice_chunk[T](data: T, index: Array) -> T:
    start = index * CHUNK_SIZE
    return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, CHUNK_SIZE), data)


def _write_chunk(output: Array, index: Array, chunk: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(output, chunk, index * CHUNK_SIZE, 0)


def _fold_chunks[T](function: Callable[..., T], first: T, data: PyTree, count: Array) -> T:
    """Folds `function(carry, index, chunk)` over the chunks that hold the first `count` rows."""

    def apply_chunk(index: Array, carry: T) -> T:
        return function(carry, index, _slice_chunk(data, index))

    return jax.lax.fori_loop(0, -(-count // CHUNK_SIZE), apply_chunk, first)


def map_chunks(function: Callable[[PyTree], Array], data: PyTree, count: Array) -> Array:
    """Maps `function` over the chunks that hold the first `count` rows. Later chunks give zeros."""

    def write_chunk(output: Array, index: Array, chunk: PyTree) -> Array:
        return _write_chunk(output, index, function(chunk))

    spec = jax.eval_shape(lambda: function(_slice_chunk(data, jnp.int32(0))))
    zeros = jnp.zeros((len(jax.tree.leaves(data)[0]), *spec.shape[1:]), spec.dtype)
    return _fold_chunks(write_chunk, zeros, data, count)


class FeatureData(struct.PyTreeNode):
    """N episodes of T observations, of which the first `count` are filled. Padding is 0.

    Attributes:
        features: `[N, T, d]`, less their mean, which is `origin`.
        actions: `[N, T - 1]`.
        rewards: `[N, T - 1]`.
        is_terminal: `[N, T - 1]` whether a step terminated its episode.
        is_observed: `[N, T]` whether an observation is part of an episode, and not padding.
        scatter: `[d, d]` the sum of the outer products of the features.
        layer_sums: `[T, d]` the sum of the features of each layer.
        learned_size: How many of the last features come from a network.
    """

    features: Array
    actions: Array
    rewards: Array
    is_terminal: Array
    is_observed: Array
    count: Array
    origin: Array
    scatter: Array
    layer_sums: Array
    learned_size: int = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        features: Array,
        actions: Array,
        rewards: Array,
        is_terminal: Array,
        is_observed: Array,
        learned_size: int,
    ) -> FeatureData:
        """Centres the features, and computes their sums."""
        _, length, size = features.shape
        layer_sizes = is_observed.sum(0, dtype=jnp.int32)
        count = layer_sizes[0]

        def subtract(chunk: Array, index: Array, origin: Array) -> Array:
            return jnp.where(_slice_chunk(is_observed, index)[..., None], chunk - origin, 0)

        # Offsets from one row are exactly 0 for constant data, where a sum would leave rounding.
        def add_offsets(total: Array, index: Array, chunk: Array) -> Array:
            return total + subtract(chunk, index, features[0, 0]).sum(0)

        sums = _fold_chunks(add_offsets, jnp.zeros((length, size), "f4"), features, count)
        shift = sums.sum(0) / layer_sizes.sum()
        origin = features[0, 0] + shift

        def center_chunk(carry: tuple[Array, Array], index: Array, _: None) -> tuple[Array, Array]:
            """Works in place, since the features are the largest array of a fit."""
            chunk = subtract(_slice_chunk(carry[0], index), index, origin)
            rows = chunk.reshape(-1, size)
            return _write_chunk(carry[0], index, chunk), carry[1] + multiply(rows.T, rows)

        first = (features, jnp.zeros((size, size), jnp.float32))
        centered, scatter = _fold_chunks(center_chunk, first, None, count)
        layer_sums = sums - layer_sizes[:, None] * shift
        return cls(
            centered,
            actions,
            rewards,
            is_terminal,
            is_observed,
            count,
            origin,
            scatter,
            layer_sums,
            learned_size,
        )

    def get_mask(self, rows: Array) -> Array:
        """Which of `[N, T]` observations, or of `[N, T - 1]` steps, are not padding."""
        return self.is_observed[:, -rows.shape[-1] :]

    @property
    def episodes(self) -> Array:
        """`[N, 1]` the index of each episode."""
        return jnp.arange(len(self.features), dtype=jnp.int32)[:, None]

    @property
    def layers(self) -> Array:
        """`[T]` the index of each layer."""
        return jnp.arange(self.features.shape[1], dtype=jnp.int32)

    def sum_features(self, groups: Array, size: int) -> Array:
        """`[size, d]` the sum of the features in each of `[N, T]` groups. Others are dropped."""

        def add_chunk(total: Array, _: Array, chunk: tuple[Array, Array]) -> Array:
            return scatter_add(total, chunk[1].ravel(), chunk[0].reshape(-1, self.origin.size))

        zeros = jnp.zeros((size, self.origin.size), jnp.float32)
        return _fold_chunks(add_chunk, zeros, (self.features, groups), self.count)

    def count_rows(self, shape: tuple[int, ...], *indices: Array) -> Array:
        """A table of `shape` with the number of filled rows at each of the `[N, ...]` indices."""
        mask = self.get_mask(indices[-1])
        return jnp.zeros(shape, jnp.float32).at[indices].add(mask, mode="drop")

    def sum_by_key(
        self, keys: Array, values: ArrayLike = 1.0, queries: Array | None = None
    ) -> Array:
        """Sums `values` over the filled rows with each of `[N, ...]` hashes, up to rare collisions.

        Returns:
            The sum for each of the hashes `queries`, which by default are the `keys`.
        """
        size = max(_BUCKETS_PER_KEY * keys.size, _MIN_BUCKETS)
        values = jnp.broadcast_to(jnp.float32(values * self.get_mask(keys)), keys.shape)
        buckets = get_buckets(keys, size)
        table = scatter_add(jnp.zeros(size, jnp.float32), buckets, values)
        return table[buckets if queries is None else get_buckets(queries, size)]

    def classify_outcomes(self, keys: Array) -> Array:
        """`[N, T - 1]` 1 for a reward above the mean of those with its hash, plus 2 if terminal."""
        offsets = self.rewards - self.rewards[0, 0]
        means = self.sum_by_key(keys, offsets) / jnp.maximum(self.sum_by_key(keys), 1)
        return (offsets > means + _ROUNDING * jnp.abs(means)) + 2 * self.is_terminal
