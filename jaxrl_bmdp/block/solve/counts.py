"""Transition counts over codes, and the model that they estimate."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.scipy.special import gammaln, xlogy
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp.block.solve.model import SparseModel
from jaxrl_bmdp.core.tabular import compute_expectation
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.indexing import KeyIndex

_ROUNDING = 1e-5


class ModelEstimate(struct.PyTreeNode):
    """A model, and the amount of data behind each part of it.

    Attributes:
        layer_visits: `[H, K, A]` the visits of each code and action in each layer.
        visits: `[H, K, A]` the same, summed over layers for a code whose dynamics are shared.
        reward_variances: `[H, E]` the variance of each edge's reward.
        is_layered: `[K]` whether a code has dynamics of its own in each layer.
    """

    model: SparseModel
    layer_visits: Array
    visits: Array
    reward_variances: Array
    is_layered: Array

    def compute_frontier(self) -> Array:
        """The highest probability with which a policy reaches an untried action."""

        def maximize(expected: Array, has_untried: Array) -> tuple[Array, None]:
            return jnp.maximum(expected.max(1), has_untried[:, None]), None

        model = self.model
        zeros = jnp.zeros((model.num_codes, 1), jnp.float32)
        first = model.iterate_backward(maximize, (self.visits == 0).any(2), zeros)[0]
        return jnp.where(model.start.any(), compute_expectation(model.start, first[:, 0]), 1)


@stored("solve.transition_counts")
class TransitionCounts(struct.PyTreeNode):
    """The sufficient statistics of all episodes.

    Attributes:
        edges: The observed `(code * A + action, next code)`, of which there is room for E.
        starts: `[K]` how many episodes began in each code.
        counts: `[H, E]` how often each edge was taken in each layer.
        reward_means: `[H, E]`.
        reward_scatter: `[H, E]` the sum of the squared deviations from `reward_means`.
    """

    edges: KeyIndex
    starts: Array
    counts: Array
    reward_means: Array
    reward_scatter: Array
    num_actions: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, horizon: int, num_actions: int, codes: int, edges: int) -> TransitionCounts:
        """Empty counts, with room for the given numbers of `codes` and `edges`."""
        zeros = jnp.zeros((horizon, edges), jnp.float32)
        starts = jnp.zeros(codes, jnp.float32)
        return cls(KeyIndex.create(edges), starts, zeros, zeros, zeros, num_actions)

    def add_steps(
        self, codes: Array, actions: Array, rewards: Array, mask: Array
    ) -> tuple[TransitionCounts, Array]:
        """Counts the steps of `[B, H + 1]` codes that `mask` selects, if their edges fit.

        Args:
            mask: `[B, H + 1]`. Column 0 selects the start, and column t + 1 the step of layer t.

        Returns:
            The counts, which are unchanged if the edges do not fit, and whether they fit.
        """
        keys = jnp.stack([codes[:, :-1] * self.num_actions + actions, codes[:, 1:]], axis=-1)
        edges, ids, fits = self.edges.insert(keys, mask[:, 1:])
        mask = jnp.float32(mask & fits)
        cells, weights = (jnp.arange(actions.shape[1]), ids), mask[:, 1:]
        # Welford's update from an observed reward is accurate whatever the offset of the rewards.
        counts = self.counts.at[cells].add(weights)
        is_first = (self.counts[cells] == 0) & (weights > 0)
        firsts = (cells[0], jnp.where(is_first, cells[1], edges.capacity))
        means = (
            self.reward_means.at[firsts]
            .set(-jnp.inf, mode="drop")
            .at[firsts]
            .max(rewards, mode="drop")
        )
        deviations = weights * (rewards - means[cells])
        means = scatter_add(means, cells, deviations / jnp.maximum(counts[cells], 1))
        scatter = scatter_add(self.reward_scatter, cells, deviations * (rewards - means[cells]))
        starts = self.starts.at[codes[:, 0]].add(mask[:, 0])
        return TransitionCounts(edges, starts, counts, means, scatter, self.num_actions), fits

    def remove_pairs(self, removed: Array) -> TransitionCounts:
        """Deletes the edges of the `[K * A]` pairs that are `removed`."""
        kept = self.counts.any(0) & ~removed[self.edges.keys[:, 0]]
        edges, sources = self.edges.select(kept)
        tables = (self.counts, self.reward_means, self.reward_scatter)
        counts, means, scatter = (table[:, sources] for table in tables)
        return TransitionCounts(edges, self.starts, counts, means, scatter, self.num_actions)

    def _get_unnormalized_model(self) -> SparseModel:
        start = self.starts / jnp.maximum(self.starts.sum(), 1)
        pairs, successors = self.edges.keys.T
        return SparseModel(
            start, pairs, successors, self.counts, self.reward_means, self.num_actions
        )

    def _pool_rewards(self) -> tuple[Array, Array]:
        """`[E]` the mean and the variance of each edge's reward over all layers."""
        weights = self.counts / jnp.maximum(self.counts.sum(0), 1)
        # Offsets from one layer's mean are exactly 0 for a constant reward.
        origin = jnp.where(self.counts > 0, self.reward_means, -jnp.inf).max(0)
        origin = jnp.where(self.counts.any(0), origin, 0)
        means = origin + (weights * (self.reward_means - origin)).sum(0)
        spread = self.reward_scatter / jnp.maximum(self.counts, 1)
        return means, (weights * (spread + (self.reward_means - means) ** 2)).sum(0)

    def estimate_model(self, is_layered: Array, discount: ArrayLike = 1.0) -> ModelEstimate:
        """The maximum-likelihood model. A layer without data of its own takes the pooled data."""
        model = self._get_unnormalized_model()
        horizon, pairs = model.horizon, model.pairs
        layer_visits = model.compute_pair_means(1.0)
        pooled_visits = layer_visits.sum(0)
        edge_visits = layer_visits.reshape(horizon, -1)[:, pairs]
        own = is_layered[pairs // self.num_actions] & (edge_visits > 0)
        pooled = self.counts.sum(0) / jnp.maximum(pooled_visits.ravel()[pairs], 1)
        means, variances = self._pool_rewards()
        spread = self.reward_scatter / jnp.maximum(self.counts - 1, 1)
        weights = jnp.float32(discount) ** jnp.arange(horizon, dtype=jnp.float32)[:, None]
        model = model.replace(
            probabilities=jnp.where(own, self.counts / jnp.maximum(edge_visits, 1), pooled),
            rewards=weights * jnp.where(own, self.reward_means, means),
        )
        visits = jnp.where(is_layered[:, None], layer_visits, pooled_visits)
        variances = weights**2 * jnp.maximum(jnp.where(own, spread, variances), 0)
        return ModelEstimate(model, layer_visits, visits, variances, is_layered)

    def estimate_concentration(self) -> Array:
        """The c for which the visit after n others has a new outcome with probability c / (n + c).

        It is the concentration of a Dirichlet process that all codes and actions share. A reward
        that varies within a layer counts as a second outcome.
        """
        model, totals = self._get_unnormalized_model(), self.counts.sum(0)
        visits = model.sum_by_pair(totals)
        varies = self.reward_scatter > self.counts * (_ROUNDING * self.reward_means) ** 2
        repeats = jnp.where(visits > 1, jnp.log(2 * visits - 1), 0).sum()
        new_outcomes = (totals > 0).sum() - (visits > 0).sum() + varies.any(0).sum()
        return jnp.float32((new_outcomes + 1) / (repeats + 1))

    def compute_layer_evidence(self) -> Array:
        """`[K]` the log Bayes factor that a code's transitions or rewards differ by layer."""
        model, counts = self._get_unnormalized_model(), self.counts
        visits = model.compute_pair_means(1.0)
        pooled = counts.sum(0) / jnp.maximum(visits.sum(0).ravel()[model.pairs], 1)
        prior = jnp.maximum(pooled, 1e-9)
        # A Dirichlet of strength 1 around the pooled distribution, against that distribution.
        transitions = gammaln(counts + prior) - gammaln(prior) - xlogy(counts, prior)

        means, variances = self._pool_rewards()
        variances = jnp.maximum(variances, self.reward_scatter / jnp.maximum(counts, 1))
        variances += (_ROUNDING * means) ** 2 + 1e-30
        ratios = jnp.where(counts > 0, (self.reward_means - means) ** 2 / variances, 0)
        rewards = (counts * jnp.log1p(ratios) - jnp.log1p(counts)) / 2

        terms = jnp.where(counts[..., None] > 0, jnp.stack([transitions, rewards], axis=-1), 0)
        cells = jax.lax.map(model.sum_by_pair, terms)
        cells = cells.at[..., 0].add(-gammaln(visits + 1))
        # Either half of the layers and actions differ, or a single one does.
        many = (jnp.logaddexp(cells, 0) - jnp.log(2.0)).sum((0, 2))
        single = cells.max((0, 2)) - jnp.log1p((visits > 0).sum((0, 2)))[:, None]
        return jnp.maximum(many, single).max(1)
