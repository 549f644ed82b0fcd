"""Drops rows from a data set of static size, by overwriting them with the other rows."""

import jax
import jax.numpy as jnp
from jax import Array


def impute_rows[T](rows: T, is_valid: Array | None, *, boundary: int = 0) -> T:
    """Replaces each row outside the `[n]` mask `is_valid` by a valid one, used in rotation.

    Args:
        rows: A pytree of `[n, ...]` arrays. They become zeros if no row is valid.
        is_valid: None keeps every row.
        boundary: The rows before this index and the rest, such as training and held-out rows, are
            each imputed from their own part, unless it has no valid row.

    >>> impute_rows(jnp.arange(5), jnp.array([False, True, False, True, False])).tolist()
    [1, 1, 3, 3, 1]
    """
    if is_valid is None:
        return rows
    indices = jnp.arange(len(is_valid), dtype=jnp.int32)
    valid_counts = jnp.cumsum(is_valid, dtype=jnp.int32)
    total, leading = valid_counts[-1], is_valid[:boundary].sum(dtype=jnp.int32)
    offsets = jnp.where((indices < boundary) | (leading == total), 0, leading)
    counts = jnp.where((indices < boundary) & (leading > 0), leading, total - offsets)
    ranks = offsets + (indices - valid_counts) % jnp.maximum(counts, 1)
    sources = jnp.where(is_valid, indices, jnp.searchsorted(valid_counts, ranks, side="right"))
    return jax.tree.map(
        lambda leaf: jnp.where(total > 0, leaf[sources], jnp.zeros_like(leaf)), rows
    )
