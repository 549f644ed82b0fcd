"""Pytrees whose leaves are stacked along a leading axis: by layer, by restart or by seed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

type PyTree = Any


class IndexOutOfRangeError(IndexError, ValueError):
    """An index that JAX would clamp without an error."""


def _check_bounds(shape: tuple[int, ...], index: Any) -> None:
    for size, entry in zip(shape, index if isinstance(index, tuple) else (index,), strict=False):
        if isinstance(entry, jax.core.Tracer | slice):
            continue
        values = np.asarray(entry)
        if values.dtype.kind not in "iu":
            return
        if (invalid := values[(values < -size) | (values >= size)]).size:
            raise IndexOutOfRangeError(f"index {invalid[0]} is out of range for {size} entries")


def take[T](stacked: T, index: ArrayLike | tuple[ArrayLike, ...]) -> T:
    """Returns entry `index` of every leaf, such as one seed's result out of a vmapped run.

    A negative index counts from the end. An index out of range raises `IndexError`, unless it is
    traced, in which case JAX clamps it.

    >>> take({"value": jnp.array([3, 5])}, 1)
    {'value': Array(5, dtype=int...)}
    """
    for shape in {np.shape(leaf) for leaf in jax.tree.leaves(stacked)}:
        _check_bounds(shape, index)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], stacked)


def set_entry[T](stacked: T, index: ArrayLike | tuple[ArrayLike, ...], entry: T) -> T:
    """Returns `stacked` with `entry` at `index` of every leaf."""
    return jax.tree.map(lambda leaf, new: jnp.asarray(leaf).at[index].set(new), stacked, entry)


def make_stacked_zeros[T](like: T, *sizes: int) -> T:
    """Returns zeros shaped like `like` (arrays or shape structs), behind leading axes `sizes`."""
    return jax.tree.map(lambda leaf: jnp.zeros((*sizes, *leaf.shape), leaf.dtype), like)


def make_full(shape: tuple[int, ...], value: Any, dtype: Any) -> jax.Array:
    """Like `jnp.full`, but a plain call fills the array on the host, which compiles nothing."""
    if isinstance(jax.device_put(0), jax.core.Tracer):
        return jnp.full(shape, value, dtype)
    return jax.device_put(np.full(shape, value, dtype))


def cast_like[T](tree: T, like: T) -> T:
    """`tree` with the dtypes of `like`, as the carry of a loop needs. NumPy values stay NumPy."""

    def cast(leaf: Any, model: Any) -> Any:
        return (leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)).astype(model.dtype)

    return jax.tree.map(cast, tree, like)


def copy_arrays[T](tree: T) -> T:
    """`tree` in new device buffers, which may be donated without affecting the caller."""
    return jax.tree.map(
        lambda leaf: (
            leaf if isinstance(leaf, jax.core.Tracer) else jax.device_put(leaf, may_alias=False)
        ),
        tree,
    )
