"""The M step: each layer has its own rows, which shrink to the row pooled over the layers."""

import jax.numpy as jnp
import optax
from jax import Array
from jax.scipy.special import xlogy

from jaxrl_bmdp.pomdp.em import Tables
from jaxrl_bmdp.pomdp.probability import TINY, normalise_rows

_PSEUDOCOUNT = 0.1
# A row differs from the pooled one if its G statistic exceeds this multiple of its degrees of
# freedom. Emissions need more, so that what either table explains is attributed to the transitions.
_DYNAMICS_THRESHOLD = 2.0
_EMISSION_THRESHOLD = 6.0
# The penalty for each free emission parameter, in nats. Other parameters cost 1.
_EMISSION_PENALTY = 3.0


def _pool_counts(counts: Array, axis: int | tuple[int, ...]) -> Array:
    return normalise_rows(counts.sum(axis, keepdims=True) + _PSEUDOCOUNT / counts.shape[-1])


def _shrink_rows(counts: Array, pooled: Array, threshold: float) -> tuple[Array, Array]:
    """James-Stein estimates of rows of probabilities, and their effective number of parameters."""
    frequencies, totals = normalise_rows(counts), counts.sum(-1, keepdims=True)
    statistic = 2 * xlogy(counts, frequencies / pooled + TINY).sum(-1, keepdims=True)
    support_size = jnp.minimum(totals * pooled + counts, 1).sum(-1, keepdims=True)
    degrees = jnp.maximum(support_size - 1, 1)
    weights = 1 - threshold * degrees / jnp.maximum(statistic, threshold * degrees)
    return weights * frequencies + (1 - weights) * pooled, (weights * degrees).sum()


def _estimate_free_emissions(counts: Tables, symbol_prior: Array) -> tuple[Array, Array, Array]:
    """The first and later emissions, and their parameter count: by action, by layer, then both."""
    later, threshold = counts.emissions, _EMISSION_THRESHOLD
    pooled = normalise_rows(later.sum((0, 1)) + symbol_prior)
    by_action, action_size = _shrink_rows(later.sum(0, keepdims=True), pooled, threshold)
    # A layer is compared with what its own distribution of actions would emit.
    expected = normalise_rows((later.sum(-1, keepdims=True) * by_action).sum(1, keepdims=True))
    by_layer, layer_size = _shrink_rows(later.sum(1, keepdims=True), expected, threshold)
    later, size = _shrink_rows(later, normalise_rows(by_action * by_layer / expected), threshold)
    # The first observation is often uninformative, so its rows shrink to their mean over states.
    first = counts.first_emissions
    first, first_size = _shrink_rows(first, _pool_counts(first, 0), _DYNAMICS_THRESHOLD)
    return first, later, action_size + layer_size + size + first_size


def estimate_rewards(bin_counts: Array, reward_sums: Array) -> tuple[Array, Array, Array]:
    """The `[H, A, S, B]` reward histograms, the `[H, A, S]` means, and their parameter count."""
    by_state = normalise_rows(bin_counts.sum(0) + _PSEUDOCOUNT * _pool_counts(bin_counts, (0, 2)))
    histograms, size = _shrink_rows(bin_counts, by_state, _DYNAMICS_THRESHOLD)
    visit_counts = bin_counts.sum(-1)
    means = reward_sums.sum((0, 2), keepdims=True) / (
        visit_counts.sum((0, 2), keepdims=True) + TINY
    )
    for axis in 0, ():
        means = (reward_sums.sum(axis) + means) / (visit_counts.sum(axis) + 1)
    return histograms, means, size


def estimate_layered_tables(counts: Tables, shares_emissions: Array) -> tuple[Tables, Array]:
    """The tables for the expected `counts`, and the penalty for their free parameters, in nats.

    Args:
        shares_emissions: Whether all layers and actions have the same emissions.
    """
    transitions, transition_size = _shrink_rows(
        counts.transitions, _pool_counts(counts.transitions, 0), _DYNAMICS_THRESHOLD
    )
    symbol_counts = counts.emissions.sum((0, 1)) + counts.first_emissions
    symbol_prior = _PSEUDOCOUNT * _pool_counts(symbol_counts, 0)
    shared = normalise_rows(symbol_counts + symbol_prior)
    first_emissions, emissions, emission_size = optax.tree.where(
        shares_emissions,
        (shared, shared, jnp.zeros(())),
        _estimate_free_emissions(counts, symbol_prior),
    )
    # The prior gives rare states more of an unobserved symbol. With a known reward for that symbol,
    # this would be a count bonus.
    is_observed = symbol_counts.sum(0) > 0
    first_emissions, emissions = first_emissions * is_observed, emissions * is_observed
    histograms, rewards, reward_size = estimate_rewards(counts.reward_bins, counts.rewards)
    start = _pool_counts(counts.start, ())
    tables = Tables(start, transitions, first_emissions, emissions, histograms, rewards)
    return tables, transition_size + reward_size + _EMISSION_PENALTY * emission_size
