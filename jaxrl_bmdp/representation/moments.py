"""Estimates and tests based on the group means of whitened points.

Whitening gives a low-variance informative direction the same weight as a high-variance distractor.
Nothing here calls LAPACK: on matrices this small, its thread pool costs more than a whole fit.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp.representation.clustering import MASKED_LOGIT, LinearClassifier

_RIDGE = 1e-4
_MAX_SQUARED_NORM = 100.0
_DISCRIMINANT_STEPS = 4
_NEWTON_SCHULZ_STEPS = 20


def _sum_by_group(points: Array, groups: Array, num_groups: int) -> tuple[Array, Array]:
    """The `[num_groups, k]` sums of the points in each group, and their `[num_groups, 1]` count."""
    padded = jnp.pad(points, ((0, 0), (0, 1)), constant_values=1)
    sums = scatter_add(jnp.zeros((num_groups, padded.shape[1]), padded.dtype), groups, padded)
    return sums[:, :-1], sums[:, -1:]


def _compute_inverse_cholesky(points: Array) -> Array:
    """The `[k, k]` map after which centred `points` have unit variance wherever they vary."""
    covariance = jnp.dot(points.T, points, precision="highest") / len(points)
    size = len(covariance)
    identity = jnp.eye(size, dtype=points.dtype)
    ridge = _RIDGE * jnp.maximum(jnp.trace(covariance) / size, 1)

    def eliminate_column(pivot: Array, rows: Array) -> Array:
        """One step of Cholesky's method, which turns the appended identity into the inverse."""
        row = rows[pivot] * jax.lax.rsqrt(jnp.maximum(rows[pivot, pivot], ridge))
        offset = jnp.arange(size)[:, None] - pivot
        return jnp.where(offset == 0, row, rows - (offset > 0) * row[:size, None] * row)

    rows = jnp.concatenate([covariance + ridge * identity, identity], axis=1)
    return jax.lax.fori_loop(0, size, eliminate_column, rows)[:, size:].T


def compute_whitening_matrix(points: Array, max_rank: int = 64) -> Array:
    """`[d, k]` a map that whitens the `max_rank` leading directions of centred `[n, d]` points."""
    if points.shape[1] <= max_rank:
        return _compute_inverse_cholesky(points)

    def iterate_subspace(_: Array, basis: Array) -> Array:
        basis = points.T @ (points @ basis) / len(points)
        return basis @ _compute_inverse_cholesky(points @ basis)

    shape = (points.shape[1], max_rank)
    initial = jax.random.normal(make_philox_key(jax.random.key(0)), shape, points.dtype)
    return jax.lax.fori_loop(0, 2, iterate_subspace, initial)


def compute_chi_squared_evidence(statistic: Array, degrees_of_freedom: Array) -> Array:
    """Minus the log of Chernoff's bound on the upper tail of a chi-squared variable."""
    ratio = jnp.maximum(statistic / degrees_of_freedom, 1)
    return degrees_of_freedom * (ratio - 1 - jnp.log(ratio)) / 2


def compute_dependence_evidence(
    whitened: Array, contexts: Array, labels: Array, sizes: tuple[int, int]
) -> Array:
    """Evidence, in nats, that the mean of the `[n, k]` points depends on labels given the context.

    It is a chi-squared test of all (context, label) groups together and of the most extreme alone.
    Points are whitened again within contexts, which exposes a few rows in the wrong context.

    Args:
        sizes: The number of contexts, and of labels.
    """
    sums, counts = _sum_by_group(whitened, contexts, sizes[0])
    residuals = whitened - (sums / jnp.maximum(counts, 1))[contexts]
    residuals = residuals @ _compute_inverse_cholesky(residuals)
    # Clipping keeps a single outlier from being significant.
    squared_norms = (residuals**2).sum(-1, keepdims=True)
    residuals *= jnp.sqrt(_MAX_SQUARED_NORM / jnp.maximum(squared_norms, _MAX_SQUARED_NORM))
    context_count = (counts > 0).sum(dtype=jnp.float32)
    rank = jnp.maximum(squared_norms.sum() / jnp.maximum(len(whitened) - context_count, 1), 1)

    sums, counts = _sum_by_group(residuals, contexts * sizes[1] + labels, sizes[0] * sizes[1])
    statistics = (sums**2 / jnp.maximum(counts, 1)).sum(-1)
    group_count = (counts > 0).sum(dtype=jnp.float32)
    degrees_of_freedom = jnp.maximum(group_count - context_count, 1) * rank
    return jnp.maximum(
        compute_chi_squared_evidence(statistics.sum(), degrees_of_freedom),
        compute_chi_squared_evidence(statistics.max(), rank) - jnp.log(group_count),
    )


def compute_discriminant_projection(whitened: Array, groups: Array, num_groups: int) -> Array:
    """`[k, k]` the projection on the directions in which the group means differ significantly."""
    sums, counts = _sum_by_group(whitened, groups, num_groups)
    group_count = (counts > 0).sum(dtype=jnp.float32)
    # The Marchenko-Pastur edge, with a margin: the top eigenvalue if the means are equal.
    null_eigenvalue = (jnp.sqrt(group_count) + jnp.sqrt((whitened**2).sum(-1).mean()) + 0.5) ** 2
    identity = jnp.eye(whitened.shape[1], dtype=whitened.dtype)
    excess = sums.T @ (sums / jnp.maximum(counts, 1)) - null_eigenvalue * identity

    def refine_sign(_: Array, matrix: Array) -> Array:
        """A Newton-Schulz step, which moves each eigenvalue towards -1 or 1."""
        return 1.5 * matrix - 0.5 * matrix @ matrix @ matrix

    sign = jax.lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, refine_sign, excess / jnp.linalg.norm(excess))
    projection = (identity + sign) / 2
    return projection * (jnp.trace(projection) > 0.5)


def fit_linear_discriminant(whitened: Array, codes: Array, num_codes: int) -> LinearClassifier:
    """Refines noisy `[n]` codes by iterated linear discriminant analysis."""

    def refine_codes(codes: Array, _: None) -> tuple[Array, LinearClassifier]:
        sums, counts = _sum_by_group(whitened, codes, num_codes)
        means = sums / jnp.maximum(counts, 1)
        whitening = _compute_inverse_cholesky(whitened - means[codes])
        centers = means @ whitening
        bias = jnp.maximum(jnp.log(counts[:, 0]) - (centers**2).sum(-1) / 2, MASKED_LOGIT)
        classifier = LinearClassifier(jnp.zeros_like(whitened[0]), whitening @ centers.T, bias)
        return classifier(whitened).argmax(-1).astype(jnp.int32), classifier

    classifiers = jax.lax.scan(refine_codes, codes, length=_DISCRIMINANT_STEPS)[1]
    return jax.tree.map(lambda leaf: leaf[-1], classifiers)
