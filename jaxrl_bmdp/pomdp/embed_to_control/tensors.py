"""Outer products of the vectors in a window."""

import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp.pomdp.probability import einsum


def compute_outer_product(factors: Array) -> Array:
    """`[..., W, C]` to `[..., C^W]`: the flattened outer product of W vectors."""
    batch = factors.shape[:-2]
    product = jnp.ones((*batch, 1), factors.dtype)
    for position in range(factors.shape[-2]):
        product = (product[..., :, None] * factors[..., position, None, :]).reshape(*batch, -1)
    return product


def compute_half_products(factors: Array) -> tuple[Array, Array]:
    """The outer product of each half of the W vectors. One matrix product combines the two."""
    middle = factors.shape[-2] // 2
    return compute_outer_product(factors[..., :middle, :]), compute_outer_product(
        factors[..., middle:, :]
    )


def compute_moment(factors: Array, weights: Array) -> Array:
    """`[C^W]` the weighted sum of the outer products of `[T, W, C]` factors."""
    return einsum("t,ti,tj->ij", weights, *compute_half_products(factors)).ravel()


def transform_axes(tensor: Array, matrices: Array) -> Array:
    """Applies one of `[W, C, C]` matrices along each axis of flattened `[..., C^W]` tensors."""
    batch, size = tensor.shape[:-1], matrices.shape[-1]
    for matrix in matrices:
        tensor = einsum("...ir,ij->...rj", tensor.reshape(*batch, size, -1), matrix)
    return tensor.reshape(*batch, -1)
