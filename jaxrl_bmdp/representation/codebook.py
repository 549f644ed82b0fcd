"""A codebook: a hidden Markov model with one Gaussian for each code.

Features are the code's mean, plus the layer's offset, plus noise whose covariance all codes share.
That covariance holds whatever varies within codes, so the classifier ignores distractors.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.trees import make_full
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.features import FeatureData, map_chunks, multiply

INACTIVE = -1e30
"""The bias of a code that is not in use."""


@stored("representation.codebook_config")
class CodebookConfig(struct.PyTreeNode):
    """The thresholds for fitting a codebook. Distances are in standard deviations within codes.

    Attributes:
        split_evidence: The evidence, in nats, at which a group of observations proposes a code.
        min_effect: The least distance between that group's mean and its present codes.
        min_rows: The fewest observations in that group.
        max_groups: The most groups of each kind that one pass tests.
        max_splits: The most codes that one pass adds.
        min_distance: A code this near to a larger one is deleted.
        min_predictability: A code is kept if its causes lead to it this often, against any one
            larger code.
        outcome_evidence: Otherwise it is kept on this evidence, in nats, that its outcomes differ
            from those of a larger code: for a code that overlaps others, and for an isolated one.
        outcome_effects: The size of that difference, in the probability that two outcomes
            coincide. The second, smaller one counts only for an isolated code.
        max_ambiguity: The mean probability of misclassification under which a code is isolated.
        context_weight: The factor on the log-probabilities of transitions during a fit. Above 1,
            the dynamics supervise the classifier.
        min_transition: The least probability of any transition.
        offset_penalty: The cost of a layer's offset, as a fraction of its squared length.
        ridge: The fraction of each feature's total variance that is added to the covariance.
        shrinkage: The same for the median variance within codes.
        max_rounds: The most rounds of adding and deleting codes in one fit.
    """

    split_evidence: float = 9.0
    min_effect: float = 0.5
    min_rows: int = 3
    max_groups: int = struct.field(pytree_node=False, default=1024)
    max_splits: int = struct.field(pytree_node=False, default=16)
    min_distance: float = 2.0
    min_predictability: float = 0.55
    outcome_evidence: tuple[float, float] = (3.0, 0.5)
    outcome_effects: tuple[float, float] = (0.5, 0.05)
    max_ambiguity: float = 0.005
    context_weight: float = 3.0
    min_transition: float = 1e-3
    offset_penalty: float = 0.25
    ridge: float = 1e-3
    shrinkage: float = 0.1
    max_rounds: int = 6


@stored("representation.codebook")
class Codebook(struct.PyTreeNode):
    """K codes over d features and T layers. The last code is never active.

    Attributes:
        origin: `[d]`, subtracted from the features first.
        means: `[K, d]`.
        weights: `[d, K]` the inverse covariance times the means.
        bias: `[K]`, which is `INACTIVE` for a code that is not in use.
        layer_weights: `[d, T]` the inverse covariance times the layers' offsets.
        layer_bias: `[T, K]` what those offsets add to `bias`.
        log_start: `[K]` the log-probability of each first code.
        log_transitions: `[K, A, K]` the same after a code and an action.
        evidence: `[K]` the log Bayes factor that a code's outcomes differ from its substitutes'.
    """

    origin: Array
    means: Array
    weights: Array
    bias: Array
    layer_weights: Array
    layer_bias: Array
    log_start: Array
    log_transitions: Array
    evidence: Array

    @classmethod
    def create(cls, num_features: int, horizon: int, num_actions: int, capacity: int) -> Codebook:
        """The codebook that gives code 0 to everything."""
        d, t, k = num_features, horizon + 1, capacity
        shapes = ((d,), (k, d), (d, k), (k,), (d, t), (t, k), (k,), (k, num_actions, k), (k,))
        codebook = cls(*(make_full(shape, 0, jnp.float32) for shape in shapes))
        return codebook.replace(bias=make_full((k,), INACTIVE * (np.arange(k) > 0), jnp.float32))

    @property
    def is_active(self) -> Array:
        return self.bias > INACTIVE

    def compute_logits(self, features: Array, layer: ArrayLike | None) -> Array:
        """`[K]` the log-likelihood of each code, up to a constant. `layer` may be unknown."""
        centred = features - self.origin
        logits = multiply(centred, self.weights) + self.bias
        if layer is not None:
            return logits + jnp.asarray(self.layer_bias)[layer]
        by_layer = multiply(centred, self.layer_weights)[:, None] + self.layer_bias
        return logits + jax.nn.logsumexp(by_layer, axis=0)

    def get_log_prior(self, layer: ArrayLike, code: Array, action: Array) -> Array:
        """`[..., K]` the log-probability of each code of `layer`, after `code` and `action`."""
        later = jnp.asarray(self.log_transitions)[code, action]
        return jnp.where(layer == 0, self.log_start, later)

    def fit_transitions(
        self, data: FeatureData, labels: Array, floor: float, exponent: float = 0.0
    ) -> Codebook:
        """Estimates the transitions from `[N, T]` labels.

        After n visits, an unseen outcome has the probability `floor / (n + 1) ** exponent`.
        """

        def normalize(counts: Array) -> Array:
            totals = counts.sum(-1, keepdims=True) + 1
            return jnp.log(counts / totals + floor / totals**exponent)

        shape = self.log_transitions.shape
        steps = data.count_rows(shape, labels[:, :-1], data.actions, labels[:, 1:])
        starts = jnp.zeros(shape[0], jnp.float32).at[labels[:, 0]].add(data.is_observed[:, 0])
        return self.replace(log_start=normalize(starts), log_transitions=normalize(steps))

    def label_episodes(
        self, data: FeatureData, logits: Array, labels: Array, weight: Array
    ) -> Array:
        """`[N, T]` the likeliest code of each observation, given the steps before and after it.

        Args:
            logits: `[N, T, K]` the log-likelihoods, without `layer_bias`.
            labels: `[N, T]` earlier labels, which supply the code after each observation.
            weight: The factor on the log-probabilities of transitions.
        """
        by_successor = self.log_transitions.T

        def advance(codes: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
            layer, logits, actions_before, actions, next_codes, has_next = step
            context = self.get_log_prior(layer, codes, actions_before)
            context += has_next[:, None] * by_successor[next_codes, actions]
            codes = (logits + self.layer_bias[layer] + weight * context).argmax(1).astype(jnp.int32)
            return codes, codes

        def label_chunk(chunk: tuple[Array, ...]) -> Array:
            logits, actions, labels, is_observed = (each.swapaxes(0, 1) for each in chunk)
            actions = jnp.pad(actions, ((1, 1), (0, 0)))
            steps = (data.layers, logits, actions[:-1], actions[1:], jnp.roll(labels, -1, axis=0))
            has_next = jnp.pad(is_observed[1:], ((0, 1), (0, 0)))
            return jax.lax.scan(advance, labels[0], (*steps, has_next))[1].T

        return map_chunks(label_chunk, (logits, data.actions, labels, data.is_observed), data.count)


class Moments(struct.PyTreeNode):
    """The least-squares decomposition of labelled features.

    Attributes:
        sizes: `[K]` the number of observations of each code.
        means: `[K, d]` the term of each code.
        offsets: `[T, d]` the term of each layer.
        whitening: `[d, d]` the map after which the residuals have unit covariance.
        degrees_of_freedom: The directions in which they vary, which is their mean squared length.
    """

    sizes: Array
    means: Array
    offsets: Array
    whitening: Array
    degrees_of_freedom: Array

    @classmethod
    def estimate(
        cls, data: FeatureData, labels: Array, fallback: Array, config: CodebookConfig
    ) -> Moments:
        """The moments under `[N, T]` labels. A code without rows keeps its `fallback` mean."""
        (capacity, size), length = fallback.shape, labels.shape[1]
        table = data.count_rows((length, capacity), data.layers, labels)
        sizes, sums = table.sum(0), data.sum_features(labels, capacity)
        shares = table / jnp.maximum(sizes, 1)
        system = jnp.diag(table.sum(1) + config.ridge * data.count)
        offsets = jnp.linalg.solve(
            system - multiply(shares, table.T), data.layer_sums - multiply(shares, sums)
        )
        means = sums / jnp.maximum(sizes, 1)[:, None] - multiply(shares.T, offsets)

        rows = sizes.sum()
        explained = multiply(sums.T, means) + multiply(data.layer_sums.T, offsets)
        covariance = (data.scatter - explained) / rows
        total, noise = jnp.diag(data.scatter) / rows, jnp.maximum(jnp.diag(covariance), 0)
        penalty = config.ridge * (total + total.mean() / 10) + config.shrinkage * jnp.median(noise)
        penalty += size / rows * noise + 1e-20  # Few rows underestimate the smallest variances.
        factor = jnp.linalg.cholesky(covariance + jnp.diag(penalty))
        whitening = solve_triangular(factor, jnp.eye(size, dtype=jnp.float32), lower=True).T
        degrees_of_freedom = jnp.maximum(size - ((whitening**2).sum(1) * penalty).sum(), 1)
        return cls(
            sizes,
            jnp.where(sizes[:, None] > 0, means, fallback),
            offsets,
            whitening,
            degrees_of_freedom,
        )

    @property
    def errors(self) -> Array:
        """`[K]` the expected squared error of each mean, after whitening."""
        return self.degrees_of_freedom / jnp.maximum(self.sizes, 1)


def compute_squared_distances(first: Array, second: Array) -> Array:
    """`[m, n]` the squared distances between `[m, d]` and `[n, d]` points."""
    return (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * multiply(first, second.T)
