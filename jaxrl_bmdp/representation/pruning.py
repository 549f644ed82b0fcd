"""Finds codes whose deletion would lose nothing.

A code is kept if the step before predicts it, or if its actions have other outcomes than those of
the larger codes that could replace it: the nearest one, and the likeliest one given the step
before. Isolated codes pool that evidence. Codes that only describe noise, style or distractors pass
neither test.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp.representation.codebook import (
    Codebook,
    CodebookConfig,
    Moments,
    compute_squared_distances,
)
from jaxrl_bmdp.representation.features import FeatureData, map_chunks, multiply
from jaxrl_bmdp.representation.indexing import ABSENT, hash_integers

_DIFFERING_SHARE = 0.05  # Two states may behave alike under most actions.
_MIN_VARIANCE = 0.1
_TEMPERATURE = 4.0  # The tails of real noise are heavier than a Gaussian's.


def _sum_by_code(data: FeatureData, labels: Array, values: Array, capacity: int) -> Array:
    return scatter_add(jnp.zeros(capacity, jnp.float32), labels, values * data.get_mask(labels))


def _find_competing_codes(arrivals: Array, ranks: Array) -> tuple[Array, Array]:
    """For each code and cause, the larger code that the cause led to most often, and how often.

    Args:
        arrivals: `[K, K * A]` how often each code followed each code and action.
        ranks: `[K]` the rank of each code by size.
    """
    capacity = len(ranks)
    counts = jnp.int32(jnp.minimum(arrivals, 2**30 // capacity))
    packed = counts * capacity + jnp.arange(capacity, dtype=jnp.int32)[:, None]
    by_size = jnp.pad(packed[jnp.argsort(ranks)][1:], ((0, 1), (0, 0)))
    competing_counts, competing_codes = jnp.divmod(
        jax.lax.cummax(by_size, reverse=True)[ranks], capacity
    )
    return competing_codes, jnp.float32(competing_counts)


def _measure_predictability(arrivals: Array, competing_counts: Array, num_actions: int) -> Array:
    """`[K]` how often the causes of a code lead to it rather than to its competing code."""
    shares = (arrivals - 0.5) / jnp.maximum(arrivals + competing_counts, 1)
    # A distractor that persists would make any code predictable from itself.
    arrivals *= jnp.arange(len(arrivals))[:, None] != jnp.arange(arrivals.shape[1]) // num_actions
    return (arrivals * shares).sum(1) / jnp.maximum(arrivals.sum(1), 1)


def _compute_imbalance_evidence(counts: Array, visits: Array) -> Array:
    """The log Bayes factor that an outcome's `[2, ...]` counts are not in proportion to `visits`.

    The alternative draws the proportion from a beta distribution of strength 1.
    """
    shares = visits.clip(1) / visits.clip(1).sum(0)
    terms = gammaln(jnp.concatenate([counts + shares, shares, counts.sum(0, keepdims=True) + 1]))
    evidence = (terms[:2] - terms[2:4] - counts * jnp.log(shares)).sum(0) - terms[4]
    # Only a hash collision gives more outcomes than visits.
    return jnp.where((counts <= visits).all(0) & (visits > 0).all(0), evidence, 0)


def _compare_outcomes(
    data: FeatureData, labels: Array, substitutes: Array, by_layer: Array, effects: Array
) -> Array:
    """`[2, K]` log Bayes factors that some actions have other outcomes in a code's substitutes.

    Unless two codes behave alike, two steps from one of them have the same outcome more often than
    one step from each. That test has little power where an action has many outcomes, so the second
    compares the counts of each outcome.

    Args:
        substitutes: `[N, T - 1]` the code that would replace each label.
        effects: `[2, K]` two sizes of that difference to test for.
    """
    codes, following = labels[:, :-1], labels[:, 1:]
    contexts = hash_integers(data.layers[1:] * by_layer, data.actions)
    prefixes = hash_integers(contexts, data.classify_outcomes(contexts))
    # A distractor that persists keeps a step in its code, where the substitute would keep its own.
    translated = jnp.where(following == codes, substitutes, following)
    sources = jnp.stack([codes, substitutes, substitutes])
    outcomes = hash_integers(prefixes, jnp.stack([following, following, translated]), sources)
    same_code, *same_substitute = data.sum_by_key(outcomes[0], queries=outcomes)
    same_both = data.sum_by_key(hash_integers(outcomes[0], substitutes))

    sum_columns = jax.vmap(data.sum_by_key, (None, 0, None))
    cells, ones = hash_integers(contexts, sources[:2]), jnp.ones_like(same_code)
    own_cells = hash_integers(cells[0], substitutes)
    counts = jnp.stack([same_both, jnp.maximum(*same_substitute)])
    columns = jnp.stack([ones, counts[0] - 1, counts[1]])
    own_visits, own_pairs, matches = sum_columns(own_cells, columns, own_cells)
    other_visits, other_pairs = sum_columns(cells[0], jnp.stack([ones, same_code - 1]), cells[1])
    visits = jnp.stack([own_visits, other_visits])
    # A hash collision could give a frequency far above 1.
    within = ((own_pairs + other_pairs) / jnp.maximum((visits * (visits - 1)).sum(0), 1)).clip(0, 1)
    across = (matches / jnp.maximum(visits.prod(0), 1)).clip(0, 1)
    middle = (within + across) / 2
    variance = jnp.maximum(middle * (1 - middle), _MIN_VARIANCE)
    precision = visits.min(0) * (visits.sum(0) > 2) / variance
    ratios = precision * effects[:, codes] * (within - across - effects[:, codes] / 2)
    ratios = jnp.logaddexp(*ratios) - jnp.log(2.0)
    ratios = jnp.stack([ratios, _compute_imbalance_evidence(counts, visits)])
    evidence = jnp.logaddexp(ratios + jnp.log(_DIFFERING_SHARE), jnp.log1p(-_DIFFERING_SHARE))
    evidence /= jnp.stack([own_visits, same_both]).clip(1)  # Each test counts once.
    return jax.vmap(lambda each: _sum_by_code(data, codes, each, effects.shape[1]))(evidence)


def _measure_coverage(
    data: FeatureData, labels: Array, substitutes: Array, shape: tuple[int, ...]
) -> Array:
    """`[K]` the fraction of the actions that both a code and its two substitutes took."""
    visits = data.count_rows(shape, labels[:, :-1], data.actions)
    is_compared = (visits[substitutes, data.actions] > 0).all(0)
    compared_actions = jnp.where(is_compared, data.actions, shape[1])
    return (data.count_rows(shape, labels[:, :-1], compared_actions) > 0).mean(1, dtype="f4")


def _do_all_differ(evidence: Array, mask: Array) -> Array:
    """Whether the likeliest share of true states among the codes of `mask` is 1.

    The share p has the likelihood Π (p B + 1 - p) for Bayes factors B, and this is the sign of its
    slope at 1. Many states divide the data, so that few of them would pass a test alone.
    """
    return (1 - jnp.exp(-evidence)).sum(where=mask) > 0


def find_redundant_codes(
    data: FeatureData,
    codebook: Codebook,
    labels: Array,
    logits: Array,
    moments: Moments,
    config: CodebookConfig,
) -> tuple[Array, Array]:
    """`[K]` which codes to delete, and their new `evidence`.

    Args:
        labels: `[N, T]`.
        logits: `[N, T, K]`, without `layer_bias`.
    """
    sizes, shape = moments.sizes, codebook.log_transitions.shape[:2]
    capacity, num_actions = shape
    ranks = jnp.argsort(jnp.argsort(sizes))
    is_larger = ranks > ranks[:, None]
    white = multiply(moments.means, moments.whitening)
    distances = compute_squared_distances(white, white) - moments.errors - moments.errors[:, None]
    distances = jnp.where(is_larger, distances, jnp.inf)

    pairs = labels[:, :-1] * num_actions + data.actions
    causes = jnp.pad(pairs, ((0, 0), (1, 0)), constant_values=ABSENT)  # The start is one more.
    arrivals = data.count_rows((capacity, capacity * num_actions), labels, causes)
    competing_codes, competing_counts = _find_competing_codes(arrivals, ranks)
    predictability = _measure_predictability(arrivals, competing_counts, num_actions)

    confidence = map_chunks(
        lambda chunk: jax.nn.softmax((chunk + codebook.layer_bias) / _TEMPERATURE).max(-1),
        logits,
        data.count,
    )
    is_isolated = (
        _sum_by_code(data, labels, 1 - confidence, capacity) < config.max_ambiguity * sizes
    )
    nearest = distances.argmin(1).astype(jnp.int32)[labels]
    likeliest = jnp.where(
        competing_counts[labels, causes] > 0, competing_codes[labels, causes], nearest
    )
    substitutes = jnp.stack([nearest, likeliest])[..., :-1]
    effects = jnp.float32(config.outcome_effects)[jnp.arange(2)[:, None] * is_isolated]
    threshold = jnp.float32(config.outcome_evidence)[jnp.int32(is_isolated)]
    tests = jax.lax.map(
        lambda index: _compare_outcomes(data, labels, substitutes[index // 2], index % 2, effects),
        jnp.arange(4),
    )
    tests = jnp.where(is_isolated, tests.max(1), tests[:, 0])
    # Earlier evidence stands in for the actions on which the buffer no longer has a comparison.
    coverage = _measure_coverage(data, labels, substitutes, shape)
    remembered = codebook.evidence * (1 - coverage)
    evidence = jnp.maximum(tests.reshape(2, 2, capacity).max(1).min(0), remembered)
    is_predictable, differs = predictability > config.min_predictability, evidence > threshold
    is_distinct = distances.min(1) > config.min_distance**2
    is_candidate = (sizes > 0) & is_larger.any(1)
    is_pooled = is_candidate & is_distinct & is_isolated & ~is_predictable
    is_pooled &= jnp.isclose(coverage, 1)  # A code of a few outliers has untried actions.
    differs |= is_pooled & _do_all_differ(evidence, is_pooled) & (is_pooled & differs).any()
    return is_candidate & ~(is_distinct & (is_predictable | differs)), evidence
