"""Scatter-adds whose rounding is the same in every run, on any device."""

import math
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
    positions = jnp.arange(targets.size, dtype=jnp.int32)
    targets, order = jax.lax.sort_key_val(targets.ravel(), positions)

    def add_preceding(level: Array, sums: Array) -> Array:
        preceding = positions - (1 << level)
        in_segment = (preceding >= 0) & (targets[preceding] == targets)
        return sums + jnp.where(in_segment[:, None], sums[preceding], 0)

    sums = updates.reshape(targets.size, -1)[order]
    sums = jax.lax.fori_loop(0, (targets.size - 1).bit_length(), add_preceding, sums)
    is_segment_end = (positions == targets.size - 1) | (jnp.roll(targets, -1) != targets)
    rows = table.reshape(row_count, -1).at[jnp.where(is_segment_end, targets, row_count)]
    return rows.add(sums, mode="drop").reshape(table.shape)
