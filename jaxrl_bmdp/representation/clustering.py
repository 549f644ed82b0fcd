"""Clustering, which proposes decoders from the observations alone.

With few points in many dimensions, the estimate of a cluster's mean has a large variance. Every
distance here is corrected for it, so that a state observed once or twice is still found.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.thresholds import SelectionThresholds

MASKED_LOGIT = -1e30
"""The logit of an empty cell."""

_LLOYD_STEPS = 3
_POWER_STEPS = 3


@stored("representation.linear_classifier")
class LinearClassifier(struct.PyTreeNode):
    """An affine map from a point to logits, whose argmax is the point's cell.

    Attributes:
        origin: `[d]`, subtracted first so that large offsets cost no precision.
        weights: `[d, cells]`.
        bias: `[cells]`.
    """

    origin: Array
    weights: Array
    bias: Array

    @classmethod
    def create(cls, dimension: int, num_cells: int) -> LinearClassifier:
        """The classifier that assigns every point to cell 0."""
        shapes = ((dimension,), (dimension, num_cells), (num_cells,))
        return cls(*(jnp.zeros(shape, jnp.float32) for shape in shapes))

    def __call__(self, point: Array) -> Array:
        return jnp.dot(point - self.origin, self.weights) + self.bias


@stored("representation.clustering")
class Clustering(struct.PyTreeNode):
    """Well-separated clusters.

    Attributes:
        classifier: Assigns a point to its cluster. Clusters are numbered from 0.
        num_clusters: The number of clusters.
        min_squared_distance: The minimum over pairs of cluster means, or 0 for a single cluster.
        max_variance: The largest within-cluster variance in any direction.
    """

    classifier: LinearClassifier
    num_clusters: Array
    min_squared_distance: Array
    max_variance: Array


class _CellStatistics(struct.PyTreeNode):
    """The `[cells]` sizes and `[cells, d]` means of a partition, and its pooled variance."""

    sizes: Array
    means: Array
    variance: Array

    @classmethod
    def fit(cls, points: Array, weights: Array, cells: Array, num_cells: int) -> _CellStatistics:
        members = (jnp.arange(num_cells)[:, None] == cells) * weights
        sizes = members.sum(axis=1)
        means = members @ points / jnp.maximum(sizes, 1)[:, None]
        scatter = weights @ (points**2).sum(axis=1) - sizes @ (means**2).sum(axis=1)
        degrees_of_freedom = jnp.maximum(sizes - 1, 0).sum()
        return cls(sizes, means, jnp.maximum(scatter, 0) / jnp.maximum(degrees_of_freedom, 1))

    @property
    def mean_errors(self) -> Array:
        """`[cells]` the expected squared error of each mean."""
        return self.variance / jnp.maximum(self.sizes, 1)

    def make_classifier(self, origin: Array) -> LinearClassifier:
        """The nearest-mean classifier, unbiased for points that the means were not fitted to."""
        bias = (self.mean_errors - (self.means**2).sum(axis=1)) / 2
        return LinearClassifier(origin, self.means.T, jnp.where(self.sizes > 0, bias, MASKED_LOGIT))


def _center_points(points: Array, weights: Array) -> tuple[Array, Array, Array]:
    points, weights = points.astype(jnp.float32), weights.astype(jnp.float32)
    # Offsets from one row are exactly 0 for constant data, where a sum would have rounding error.
    reference = points[jnp.argmax(weights)]
    origin = reference + weights @ (points - reference) / jnp.maximum(weights.sum(), 1)
    return (points - origin) * weights[:, None], weights, origin


def _assign_cells(points: Array, weights: Array, num_cells: int) -> Array:
    """`[n]` cells by k-means, which seeds one cell after another at the worst-fitted point."""

    def update_cells(iteration: Array, cells: Array) -> Array:
        statistics = _CellStatistics.fit(points, weights, cells, num_cells)
        is_member = cells[:, None] == jnp.arange(num_cells)
        logits = statistics.make_classifier(jnp.zeros_like(points[0]))(points)
        logits -= is_member * statistics.mean_errors
        distances = (points**2).sum(axis=1) - 2 * logits.max(axis=1)
        farthest = jnp.argmax(jnp.where(weights > 0, distances, -jnp.inf))
        is_seed = (iteration % _LLOYD_STEPS == 0) & (jnp.arange(len(points)) == farthest)
        cells = jnp.where(is_seed, iteration // _LLOYD_STEPS + 1, logits.argmax(axis=1))
        return cells.astype(jnp.int32)

    initial = jnp.zeros(len(points), jnp.int32)
    return jax.lax.fori_loop(0, _LLOYD_STEPS * (num_cells - 1), update_cells, initial)


def _estimate_max_variance(residuals: Array, variance: Array, row_count: Array) -> Array:
    """The top eigenvalue of the residuals' covariance, corrected for its finite-sample bias."""

    def apply_covariance(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        direction = (residuals @ carry[0]) @ residuals
        norm = jnp.linalg.norm(direction)
        return direction / jnp.maximum(norm, 1e-30), norm / row_count

    initial = (residuals[jnp.argmax((residuals**2).sum(axis=1))], jnp.float32(0))
    eigenvalue = jax.lax.fori_loop(0, _POWER_STEPS, apply_covariance, initial)[1]
    corrected = jnp.maximum(jnp.sqrt(eigenvalue) - jnp.sqrt(variance / row_count), 0) ** 2
    return jnp.maximum(corrected, variance / residuals.shape[1])


def fit_kmeans(points: Array, weights: Array, num_cells: int) -> LinearClassifier:
    """Partitions the `[n, d]` points whose `[n]` weight is 1, and not 0, into `num_cells`."""
    points, weights, origin = _center_points(points, weights)
    cells = _assign_cells(points, weights, num_cells)
    return _CellStatistics.fit(points, weights, cells, num_cells).make_classifier(origin)


def find_clusters(
    points: Array,
    weights: Array,
    num_cells: int,
    separation: float = SelectionThresholds.cluster_separation,
) -> Clustering:
    """Runs k-means, then merges cells until all are `separation` standard deviations apart.

    >>> points = jnp.array([[0.0], [0.1], [5.0], [5.1], [0.2]])
    >>> int(find_clusters(points, jnp.ones(5), 4).num_clusters)
    2
    """
    points, weights, origin = _center_points(points, weights)
    row_count = jnp.maximum(weights.sum(), 1)
    rounding_error = 1e-5 * (points**2).sum() / row_count

    def merge_closest(carry: tuple[Array, Array, Clustering]) -> tuple[Array, Array, Clustering]:
        cells = carry[1]
        statistics = _CellStatistics.fit(points, weights, cells, num_cells)
        means, occupied = statistics.means, statistics.sizes > 0
        residuals = (points - means[cells]) * weights[:, None]
        max_variance = _estimate_max_variance(residuals, statistics.variance, row_count)
        bias = statistics.mean_errors + statistics.mean_errors[:, None]
        distances = ((means - means[:, None]) ** 2).sum(-1) - bias
        distances = jnp.where(jnp.triu(occupied & occupied[:, None], 1), distances, jnp.inf)
        error = bias * jnp.sqrt(2 * max_variance / jnp.maximum(statistics.variance, 1e-30))
        margins = distances - separation * error - separation**2 * max_variance - rounding_error
        kept, merged = jnp.divmod(jnp.argmin(margins), num_cells)
        is_separated = margins.min() > 0

        # Occupied cells are renumbered from 0. The loop ends when that and merging change nothing.
        count = occupied.sum(dtype=jnp.int32)
        converged = is_separated & (occupied == (jnp.arange(num_cells) < count)).all()
        cells = jnp.where(~is_separated & (cells == merged), kept, cells)
        cells = (jnp.cumsum(occupied) - 1)[cells].astype(jnp.int32)
        min_distance = jnp.where(count > 1, distances.min(), 0)
        result = Clustering(statistics.make_classifier(origin), count, min_distance, max_variance)
        return ~converged & jnp.isfinite(max_variance), cells, result

    zero = jnp.float32(0)
    empty = Clustering(LinearClassifier.create(origin.size, num_cells), jnp.int32(0), zero, zero)
    initial = (jnp.bool_(True), _assign_cells(points, weights, num_cells), empty)
    return jax.lax.while_loop(lambda carry: carry[0], merge_closest, initial)[2]
