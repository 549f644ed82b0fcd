"""Proposes new codes where actions or outcomes predict features that the codes do not.

Observations are grouped by the code and action that led to them, and by the code, action and
outcome that followed. If the codes are the states, the residuals of every group average to 0.
Distractors are independent of actions and outcomes, so they give rise to no code.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp.representation.codebook import CodebookConfig, Moments, compute_squared_distances
from jaxrl_bmdp.representation.features import FeatureData, multiply
from jaxrl_bmdp.representation.indexing import get_buckets, hash_integers

_BUCKETS = 2**18
_PRIOR_DEGREES_OF_FREEDOM = 30.0
_MAX_RANKED_EFFECT = 25.0
_CANDIDATES_PER_SPLIT = 4


class Proposals(struct.PyTreeNode):
    """n candidate codes.

    Attributes:
        means: `[n, d]`.
        errors: `[n]` the expected squared error of each mean, after whitening.
        effects: `[n]` the squared whitened length of each group's mean residual, less that error.
        scores: `[n]` a ranking, which is 0 for a candidate that is not significant.
    """

    means: Array
    errors: Array
    effects: Array
    scores: Array


def _center_learned_features(data: FeatureData, labels: Array, capacity: int) -> FeatureData:
    """The network's features alone, less their mean in each layer and code.

    A network does not keep the layer's effect additive, which would split every code by layer.
    """
    size, cells = data.learned_size, data.layers * capacity + labels
    learned = data.replace(features=data.features[..., -size:], origin=data.origin[-size:])
    counts = data.count_rows((len(data.layers) * capacity,), cells)
    means = learned.sum_features(cells, len(counts)) / jnp.maximum(counts, 1)[:, None]
    return learned.replace(features=(learned.features - means[cells]) * data.is_observed[..., None])


def _test_groups(
    keys: Array,
    data: FeatureData,
    learned: FeatureData,
    labels: Array,
    moments: Moments,
    config: CodebookConfig,
) -> Proposals:
    """Tests the groups of `[N, T]` bucket `keys`, up to `max_groups` of them.

    Even and odd episodes must agree. Their difference measures the noise, so neither an outlier
    nor the correlation within an episode passes the test.
    """
    size, folds = 2 * config.max_groups, data.episodes % 2
    even, odd = data.count_rows((2, _BUCKETS), folds, keys)
    is_testable = (even > 0) & (odd > 0) & (even + odd >= config.min_rows)
    slots = jnp.where(is_testable, jnp.cumsum(is_testable), size) - 1
    groups = 2 * slots.at[keys].get(mode="fill", fill_value=size) + folds
    code_counts = data.count_rows((size, len(moments.means)), groups, labels)
    layer_counts = data.count_rows((size, labels.shape[1]), groups, data.layers)
    code_sums = multiply(code_counts, moments.means)
    residuals = (
        data.sum_features(groups, size) - code_sums - multiply(layer_counts, moments.offsets)
    )
    residuals = residuals.at[:, -data.learned_size :].set(learned.sum_features(groups, size))

    rows = jnp.maximum(code_counts.sum(1, keepdims=True), 1)
    white = multiply(residuals, moments.whitening) * jax.lax.rsqrt(2 * rows)
    signal, noise = (((white[::2] + sign * white[1::2]) ** 2).sum(1) for sign in (1, -1))
    degrees_of_freedom, noise_degrees = (
        moments.degrees_of_freedom,
        moments.degrees_of_freedom + _PRIOR_DEGREES_OF_FREEDOM,
    )
    noise = degrees_of_freedom * jnp.maximum((noise + _PRIOR_DEGREES_OF_FREEDOM) / noise_degrees, 1)
    # Chernoff's bound on the tail of the F distribution.
    ratios, total = jnp.maximum(signal / noise, 1), degrees_of_freedom + noise_degrees
    evidence = total * jnp.log(
        (degrees_of_freedom * ratios + noise_degrees) / total
    ) - degrees_of_freedom * jnp.log(ratios)
    evidence /= 2

    rows = rows[::2] + rows[1::2]
    errors = noise / rows[:, 0]
    effects = (ratios - 1) * errors
    is_significant = (evidence > config.split_evidence) & (effects > config.min_effect**2)
    scores = is_significant * evidence * jnp.minimum(effects, _MAX_RANKED_EFFECT)
    sums = code_sums + residuals
    return Proposals((sums[::2] + sums[1::2]) / rows, errors, effects, scores)


def _select_best(proposals: Proposals, count: int) -> Proposals:
    best = jax.lax.top_k(proposals.scores, count)[1]
    return jax.tree.map(lambda leaf: leaf[best], proposals)


def propose_codes(
    salt: Array,
    data: FeatureData,
    labels: Array,
    moments: Moments,
    is_active: Array,
    config: CodebookConfig,
) -> Proposals:
    """The `max_splits` best candidates that repeat neither each other nor an active code.

    Args:
        salt: Chooses which groups are tested if there are too many. If it is odd, each layer has
            groups of its own, which finds states whose dynamics differ by layer.
    """
    causes = hash_integers(salt, data.layers[1:] * (salt % 2), labels[:, :-1], data.actions)
    outcomes = hash_integers(salt, labels[:, :-1], labels[:, 1:], data.classify_outcomes(causes))
    # A rare outcome is significant sooner when it is not divided among actions and layers.
    groupings = ((causes, (1, 0)), (hash_integers(causes, outcomes), (0, 1)), (outcomes, (0, 1)))
    keys = jnp.stack(
        [
            jnp.pad(get_buckets(hashes, _BUCKETS), ((0, 0), padding), constant_values=_BUCKETS)
            for hashes, padding in groupings
        ]
    )
    learned = _center_learned_features(data, labels, len(moments.means))
    tested = jax.lax.map(
        lambda keys: _test_groups(keys, data, learned, labels, moments, config), keys
    )
    tested = jax.tree.map(jnp.concatenate, tested)
    tested = _select_best(tested, _CANDIDATES_PER_SPLIT * config.max_splits)

    white = multiply(tested.means, moments.whitening)
    others = jnp.vstack([white, multiply(moments.means, moments.whitening)])
    errors = jnp.append(tested.errors, moments.errors)
    distances = compute_squared_distances(white, others) - errors - tested.errors[:, None]
    is_better = jnp.tri(len(white), k=-1, dtype=bool)
    is_competing = jnp.hstack([is_better, jnp.tile(is_active, (len(white), 1))])
    repeats = (is_competing & (distances < tested.effects[:, None] / 2)).any(1)
    return _select_best(tested.replace(scores=tested.scores * ~repeats), config.max_splits)
