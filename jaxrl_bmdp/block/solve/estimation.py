"""The model that transition counts estimate, and the evidence that its layers differ."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.scipy.special import gammaln

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import get_namespace, to_host
from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp.block.solve.counts import TransitionCounts
from jaxrl_bmdp.block.solve.model import SparseModel
from jaxrl_bmdp.representation.moments import compute_chi_squared_evidence

_ROUNDING = 1e-5


class ModelEstimate(struct.PyTreeNode):
    """A model with undiscounted rewards, and the amount of data behind each part of it.

    Attributes:
        weights: `[H]` the weight of each layer's reward in the return.
        layer_visits: `[H, K, A]` the visits of each code and action in each layer.
        pooled_visits: `[K, A]` the same, summed over layers.
        reward_deviations: `[H, E]` the standard deviation of each edge's reward.
        layer_effects: `[H, E]` how far a layer's mean reward may be from the pooled one.
        reward_limits: `[2]` the lowest and the highest reward, with 0 for a terminated episode.
        is_layered: `[K]` whether a code has dynamics of its own in each layer.
    """

    model: SparseModel
    weights: Array
    layer_visits: Array
    pooled_visits: Array
    reward_deviations: Array
    layer_effects: Array
    reward_limits: Array
    is_layered: Array

    @property
    def visits(self) -> Array:
        """`[H, K, A]` the visits behind each row of the model."""
        return jnp.where(self.is_layered[:, None], self.layer_visits, self.pooled_visits)


class PooledCounts(struct.PyTreeNode):
    """Transition counts, summed over edges or over layers.

    Attributes:
        layer_visits: `[H, K * A]` the visits of each code and action in each layer.
        visits: `[K * A]` the same over all layers.
        totals: `[E]` how often each edge was taken.
        layer_counts: `[E]` in how many layers.
        reward_means: `[E]`.
        within, between: `[E]` the scatter of the rewards within layers, and between them.
    """

    layer_visits: Array
    visits: Array
    totals: Array
    layer_counts: Array
    reward_means: Array
    within: Array
    between: Array

    def estimate_concentration(self) -> Array:
        """The c for which the visit after n others has a new outcome with probability c / (n + c).

        It is the concentration of a Dirichlet process that all codes and actions share. A reward
        that varies within a layer counts as a second outcome.
        """
        xp, pooled = get_namespace(self), to_host(self.replace(layer_visits=None))
        varies = pooled.within > pooled.totals * (_ROUNDING * pooled.reward_means) ** 2
        repeats = xp.log(xp.maximum(2 * pooled.visits - 1, 1)).sum()
        new_outcomes = (pooled.totals > 0).sum() - (pooled.visits > 0).sum() + varies.sum()
        return xp.float32(new_outcomes + 1) / (repeats + 1)


def _sum_by_pair(counts: TransitionCounts, values: Array) -> Array:
    """`[..., K * A]` the sum of `[..., E]` values over the edges of each code and action."""
    table = jnp.zeros((counts.starts.size * counts.num_actions, *values.shape[:-1][::-1]), "f4")
    return scatter_add(table, counts.edges.keys[:, 0], values.T).T


@jit
def pool_layers(counts: TransitionCounts) -> PooledCounts:
    """The sums that `estimate_model` and `compute_layer_evidence` share."""
    totals, layer_visits = counts.counts.sum(0), _sum_by_pair(counts, counts.counts)
    # Offsets from one layer's mean are exactly 0 for a constant reward.
    origin = jnp.take_along_axis(counts.reward_means, counts.counts.argmax(0)[None], 0)[0]
    offsets = counts.reward_means - origin
    terms = [counts.counts * offsets, counts.counts * offsets**2, counts.reward_scatter]
    shift, squares, within, layer_counts = jnp.stack([*terms, counts.counts > 0]).sum(1)
    shift /= jnp.maximum(totals, 1)
    between = jnp.maximum(squares - totals * shift**2, 0)
    return PooledCounts(
        layer_visits, layer_visits.sum(0), totals, layer_counts, origin + shift, within, between
    )


@jit
def estimate_model(
    counts: TransitionCounts, pooled: PooledCounts, is_layered: Array, weights: Array
) -> ModelEstimate:
    """The maximum-likelihood model. A layer without data of its own takes the pooled data.

    Args:
        weights: `[H]` the weight of each layer's reward in the return.
    """
    pairs, shape = counts.edges.keys[:, 0], (-1, counts.num_actions)
    edge_visits, totals = pooled.layer_visits[:, pairs], jnp.maximum(pooled.totals, 1)
    is_own = is_layered[pairs // counts.num_actions] & (edge_visits > 0)
    probabilities = jnp.where(is_own, counts.counts, pooled.totals) / jnp.maximum(
        jnp.where(is_own, edge_visits, pooled.visits[pairs]), 1
    )
    rewards = jnp.where(is_own, counts.reward_means, pooled.reward_means)
    variances = (pooled.within + pooled.between) / totals
    own_variances = counts.reward_scatter / jnp.maximum(counts.counts - 1, 1)
    deviations = jnp.sqrt(jnp.where(is_own, own_variances, variances).clip(0))

    # An analysis of variance bounds the variance of the layers' true means, at two standard
    # errors. The layers' offsets are scaled to that variance.
    degrees_of_freedom = jnp.maximum(pooled.layer_counts - 1, 0)
    excess = pooled.between - variances * (degrees_of_freedom - jnp.sqrt(8 * degrees_of_freedom))
    signal = counts.counts * excess.clip(0) / totals
    offsets = jnp.where(is_own, 0, counts.reward_means - pooled.reward_means)
    effects = offsets * jnp.sqrt(signal / (signal + variances + 1e-30))

    is_terminal = (counts.edges.keys[:, 1] < 0) & (pairs >= 0)
    limits = jnp.stack([deviations - rewards, deviations + rewards])
    limits = jnp.where(is_terminal, limits.clip(0), limits)
    limits = limits.max((1, 2), where=counts.counts > 0, initial=-jnp.inf) * np.float32([-1, 1])
    start = counts.starts / jnp.maximum(counts.starts.sum(), 1)
    return ModelEstimate(
        model=SparseModel(
            start, pairs, counts.successors, probabilities, rewards, counts.num_actions, is_terminal
        ),
        weights=weights,
        layer_visits=pooled.layer_visits.reshape(len(weights), *shape),
        pooled_visits=pooled.visits.reshape(shape),
        reward_deviations=deviations,
        layer_effects=effects,
        reward_limits=limits,
        is_layered=is_layered,
    )


@jit
def compute_layer_evidence(counts: TransitionCounts, pooled: PooledCounts) -> Array:
    """`[K]` the evidence, in nats, that a code's transitions or rewards differ by layer."""
    table, means = counts.counts, pooled.reward_means
    prior = pooled.totals / jnp.maximum(pooled.visits[counts.edges.keys[:, 0]], 1)
    prior = jnp.maximum(prior, 1e-9)
    # A Dirichlet of strength 1 around the pooled distribution, against that distribution.
    transitions = gammaln(table + prior) - gammaln(prior) - table * jnp.log(prior)

    variances = (pooled.within + pooled.between) / jnp.maximum(pooled.totals, 1)
    variances = jnp.maximum(variances, counts.reward_scatter / jnp.maximum(table, 1))
    variances += (_ROUNDING * means) ** 2 + 1e-30
    ratios = jnp.where(table > 0, (counts.reward_means - means) ** 2 / variances, 0)
    chi_squares = table * jnp.log1p(ratios)
    rewards = (chi_squares - jnp.log1p(table)) / 2

    visits, is_visited = pooled.layer_visits, pooled.layer_visits > 0
    degrees_of_freedom = (pooled.between > 0) * (1 - 1 / pooled.layer_counts)
    terms = jnp.stack([transitions, rewards, chi_squares, degrees_of_freedom + 0 * table])
    cells = _sum_by_pair(counts, jnp.where(table > 0, terms, 0))
    cells, (chi_squares, degrees_of_freedom) = cells[:2], cells[2:]
    cells -= gammaln(visits + 1) * np.float32([1, 0])[:, None, None]

    def reduce_by_code(reduce: Callable[..., Array], values: Array) -> Array:
        return reduce(values.reshape(len(values), len(table), -1, counts.num_actions), (1, 3))

    sums = [*(jnp.logaddexp(cells, 0) - jnp.log(2.0)), chi_squares, degrees_of_freedom, is_visited]
    *many, chi_squares, degrees_of_freedom, cell_counts = reduce_by_code(jnp.sum, jnp.stack(sums))
    single = reduce_by_code(jnp.max, cells) - jnp.log1p(cell_counts)
    slight = compute_chi_squared_evidence(chi_squares, jnp.maximum(degrees_of_freedom, 1))
    # Half of the layers and actions differ, or a single one does, or all rewards do slightly.
    return jnp.stack([*many, *single, slight]).max(0)
