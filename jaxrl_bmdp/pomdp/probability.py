"""Operations on arrays of probabilities."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

# Accelerators multiply float32 at reduced precision by default.
einsum = functools.partial(jnp.einsum, precision="highest")

TINY = 1e-30
"""Added to denominators, so that a zero probability does not produce NaN."""


def normalise_rows(weights: Array) -> Array:
    """Scales the last axis to sum to 1. A row of zeros becomes uniform."""
    weights = weights + TINY
    return weights / weights.sum(-1, keepdims=True)


def sample_index(key: Array, weights: Array) -> Array:
    """Samples an index in proportion to `weights`. An index of weight zero is never returned."""
    cumulative = jnp.cumsum(weights)
    threshold = (1 - jax.random.uniform(key, dtype=cumulative.dtype)) * cumulative[-1]
    return jnp.sum(cumulative < threshold, dtype=jnp.int32)
