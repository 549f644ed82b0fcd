"""Scatter-adds whose rounding is the same in every run, on any device."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def scatter_add(table: Array, index: Any, values: ArrayLike) -> Array:
    """Like `table.at[index].add(values)`, whose order of additions is nondeterministic on a GPU.

    >>> scatter_add(jnp.zeros(3), jnp.array([2, 0, 2]), jnp.array([0.5, 1.0, 0.25])).tolist()
    [1.0, 0.0, 0.75]
    """
    is_floating = jnp.issubdtype(jnp.result_type(values), jnp.floating)
    if jnp.ndim(values) == 0 or not is_floating or jax.default_backend() != "gpu":
        return table.at[index].add(jnp.asarray(values, table.dtype))
    return scatter_add_sorted(table, index, values)


def gather_rows(table: Array, indices: Array) -> Array:
    """`table[indices]`, whose gradient is a scatter-add. A GPU multiplies by indicators instead."""
    if jax.default_backend() != "gpu":
        return table[indices]
    indicators = jax.nn.one_hot(indices, len(table), dtype=table.dtype)
    return jnp.tensordot(indicators, table, 1, precision="highest")


def scatter_add_sorted(table: Array, index: Any, values: ArrayLike) -> Array:
    """Sorts the updates by target, sums each segment pairwise, and writes to each target once.

    If `index` consists of integer arrays, the targets are whole rows of the remaining axes, and
    one index is sorted for each row. With a slice in `index`, they are single elements.
    """
    entries = index if isinstance(index, tuple) else (index,)
    has_rows = all(jnp.issubdtype(getattr(entry, "dtype", bool), jnp.integer) for entry in entries)
    rank = len(entries) if has_rows else table.ndim
    row_count, row_shape = math.prod(table.shape[:rank]), table.shape[rank:]

    row_indices = jnp.arange(row_count, dtype=jnp.int32).reshape(table.shape[:rank])
    targets = row_indices.at[index].get(mode="fill", fill_value=row_count)
    updates = jnp.broadcast_to(jnp.asarray(values, table.dtype), targets.shape + row_shape)
    if updates.size == 0:
        return table
    sums = make_sorted_segment_sum(targets.ravel(), row_count)(updates.reshape(targets.size, -1))
    return table + sums.reshape(table.shape)


def make_segment_sum(segments: Array, count: int) -> Callable[[Array], Array]:
    """The function from `[n, ...]` floats to their `[count, ...]` sums by `[n]` `segments`.

    A GPU sorts `segments` once, here, so the function can run in a loop.
    """
    if jax.default_backend() == "gpu":
        return make_sorted_segment_sum(segments % count, count)
    return lambda rows: jnp.zeros((count, *rows.shape[1:]), rows.dtype).at[segments].add(rows)


def make_sorted_segment_sum(segments: Array, count: int) -> Callable[[Array], Array]:
    """Like `make_segment_sum`, by pairwise sums over sorted rows. Segment `count` is dropped."""
    positions = jnp.arange(segments.size, dtype=jnp.int32)
    targets, order = jax.lax.sort_key_val(segments, positions)
    is_segment_end = (positions == segments.size - 1) | (jnp.roll(targets, -1) != targets)

    def add_preceding(level: Array, sums: Array) -> Array:
        preceding = positions - (1 << level)
        in_segment = (preceding >= 0) & (targets[preceding] == targets)
        return sums + jnp.where(in_segment[:, None], sums[preceding], 0)

    def sum_segments(rows: Array) -> Array:
        sums = rows.reshape(segments.size, -1)[order]
        sums = jax.lax.fori_loop(0, (segments.size - 1).bit_length(), add_preceding, sums)
        table = jnp.zeros((count, sums.shape[1]), rows.dtype)
        table = table.at[jnp.where(is_segment_end, targets, count)].add(sums, mode="drop")
        return table.reshape(count, *rows.shape[1:])

    return sum_segments
