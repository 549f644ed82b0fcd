"""Stacks of stochastic matrices, dense or sparse, and the operations that accept both."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.probability import einsum, sample_index

MAX_SMALL_ENTRIES = 2**22
"""A model stores a table of at most this many entries as a dense array."""

_MAX_STORED_ENTRIES = 2**26

type HostMatrix = Any
"""A two-dimensional NumPy array or `scipy.sparse.csr_array`, in double precision."""


@stored("pomdp.sparse_matrices")
class SparseMatrices(struct.PyTreeNode):
    """A stack of sparse matrices in coordinate format. `np.asarray` gives the dense array.

    Attributes:
        rows, columns, values: `[..., E]` the entries of each matrix, padded with zero values.
        matrix_shape: The shape of one matrix.
    """

    rows: Array
    columns: Array
    values: Array
    matrix_shape: tuple[int, int] = struct.field(pytree_node=False)

    # Makes `numpy_array @ self` call `__rmatmul__` instead of converting `self`.
    __array_priority__ = 1000

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], *self.matrix_shape)

    @property
    def mT(self) -> SparseMatrices:
        return SparseMatrices(self.columns, self.rows, self.values, self.matrix_shape[::-1])

    def __len__(self) -> int:
        return self.shape[0]

    def __rmatmul__(self, vectors: Array) -> Array:
        """`[..., R]` vectors times a single `[R, C]` matrix."""
        terms = jnp.asarray(vectors)[..., self.rows] * self.values
        zeros = jnp.zeros((*terms.shape[:-1], self.matrix_shape[1]), terms.dtype)
        return scatter_add(zeros, (..., self.columns), terms)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return to_coo(self).toarray().astype(dtype, copy=False)


type Matrices = Any
"""An `[..., R, C]` array, or `SparseMatrices` of that shape."""


def _check_entry_count(count: int, shape: tuple[int, ...]) -> None:
    if count > _MAX_STORED_ENTRIES:
        raise ValueError(
            f"a table of shape {list(shape)} needs {count:,} stored entries for this operation, "
            f"and the limit is {_MAX_STORED_ENTRIES:,}"
        )


def pack_matrices(table: Any, max_dense_entries: int = MAX_SMALL_ENTRIES) -> Matrices:
    """Stores a `coo_array` densely if it is small or mostly non-zero, and otherwise sparsely."""
    *stack_shape, row_count, column_count = table.shape
    entries = table.reshape((-1, column_count)).tocsr().tocoo()
    matrix, row = np.divmod(entries.row, row_count)
    counts = np.bincount(matrix, minlength=math.prod(stack_shape))
    padded_count = len(counts) * int(counts.max())
    _check_entry_count(padded_count, table.shape)
    if math.prod(table.shape) <= max(max_dense_entries, 2 * padded_count):
        return table.toarray()
    position = np.arange(entries.nnz) - (counts.cumsum() - counts)[matrix]

    def pad_entries(values: np.ndarray, dtype: type) -> Any:
        padded: np.ndarray = np.zeros((len(counts), counts.max()), dtype)
        padded[matrix, position] = values
        return padded.reshape(*stack_shape, -1)

    return SparseMatrices(
        pad_entries(row, np.int32),
        pad_entries(entries.col, np.int32),
        pad_entries(entries.data, np.float64),
        (row_count, column_count),
    )


def to_coo(matrices: Matrices) -> scipy.sparse.coo_array:
    """Converts concrete `matrices` to a SciPy array of the same shape, in double precision."""
    if not isinstance(matrices, SparseMatrices):
        return scipy.sparse.coo_array(np.asarray(matrices, np.float64))
    rows, columns, values = map(np.asarray, (matrices.rows, matrices.columns, matrices.values))
    index = np.nonzero(values)
    coordinates = (*index[:-1], rows[index], columns[index])
    return scipy.sparse.coo_array((values[index].astype(np.float64), coordinates), matrices.shape)


def to_dense(matrices: Matrices) -> Array:
    """Converts `matrices`, which may be traced, to a JAX array."""
    if not isinstance(matrices, SparseMatrices):
        return jnp.asarray(matrices)
    _check_entry_count(math.prod(matrices.shape), matrices.shape)
    *stack_index, _ = jnp.indices(matrices.values.shape, sparse=True)
    index = (*stack_index, matrices.rows, matrices.columns)
    return scatter_add(jnp.zeros(matrices.shape), index, matrices.values)


def to_numpy(matrix: HostMatrix) -> np.ndarray:
    """Converts a host matrix to a dense array."""
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


def rescale_rows(matrix: Any) -> Any:
    """Makes the rows of a host array sum to 1. Rows that already do are not modified."""
    totals = matrix.sum(-1)
    totals = np.where(np.abs(totals - 1) < 1e-12, 1, totals)[..., None]
    return (matrix / totals).tocsr() if scipy.sparse.issparse(matrix) else matrix / totals


def get_host_matrix(matrices: Matrices, *index: int) -> HostMatrix:
    """One matrix of a concrete stack, with single-precision rounding removed from its row sums."""
    matrix = jax.tree.map(lambda leaf: np.asarray(leaf)[index], matrices)
    if isinstance(matrix, SparseMatrices):
        return rescale_rows(to_coo(matrix).tocsr())
    return rescale_rows(np.asarray(matrix, np.float64))


def _get_entry(stack: Matrices, index: Any) -> Matrices:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], stack)


def get_layer(stack: Matrices, layer: ArrayLike) -> Matrices:
    """Entry `layer` of a stack that has one entry for each layer, or one for all layers."""
    return _get_entry(stack, jnp.clip(layer, 0, len(stack) - 1))


def multiply_vector(vector: Array, matrices: Matrices, *index: ArrayLike) -> Array:
    """Computes `vector @ matrices[index]`, where `index` may be traced."""
    if isinstance(matrices, SparseMatrices):
        return vector @ _get_entry(matrices, index)
    # Under `vmap`, indexing first would copy one matrix for each element of the batch.
    return einsum("r,...rc->...c", vector, matrices)[index]


def sample_column(key: Array, matrices: Matrices, *index: ArrayLike) -> Array:
    """Samples from the distribution in row `matrices[index]`."""
    if not isinstance(matrices, SparseMatrices):
        return sample_index(key, _get_entry(matrices, index))
    matrix = _get_entry(matrices, index[:-1])
    return matrix.columns[sample_index(key, jnp.where(matrix.rows == index[-1], matrix.values, 0))]
