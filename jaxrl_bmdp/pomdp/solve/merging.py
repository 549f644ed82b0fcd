"""Merges the states whose difference adds little likelihood."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import get_namespace, run_while, to_host
from jaxrl_bmdp.pomdp.em import Posterior, SymbolBatch, Tables
from jaxrl_bmdp.pomdp.probability import TINY
from jaxrl_bmdp.pomdp.solve.buffer import FoldSelection
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.solve.fitting import Fit, estimate_tables, sum_posteriors

_MIN_LIKELIHOOD_RATIO = 1e-6
_MIN_WEIGHT = 1e-3


def _add_pairs(values: Array) -> Array:
    """`[N, S, S]` the sum of each pair of `[N, S]` values."""
    return values[:, None] + values[..., None]


@jit
def _compute_merge_losses(
    fit: Fit, tables: Tables, chunk: SymbolBatch, posterior: Posterior
) -> Array:
    """`[S, S]` the log likelihood lost by merging two states at one step, summed over the steps."""
    counts = fit.counts
    # The first observation is listed under one more action, as is the end of the episode.
    emissions = jnp.concatenate([tables.emissions[0], tables.first_emissions[None]]).mT
    arrivals = jnp.concatenate([counts.emissions[0].sum(-1), counts.start[None]])
    departures = jnp.pad(fit.pool_if_shared(fit.visits), ((0, 1), (0, 1), (0, 0)))

    def mix_pairs(values: Array, weights: Array) -> Array:
        weights = weights + _MIN_WEIGHT
        return _add_pairs(values * weights) / _add_pairs(weights)

    def add_step(total: Array, inputs: tuple[Array, ...]) -> tuple[Array, None]:
        priors, ratios, symbols, previous_actions, actions, departures = inputs
        likelihoods = emissions[previous_actions, symbols]
        merged = _add_pairs(priors) * mix_pairs(likelihoods, arrivals[previous_actions])
        merged *= mix_pairs(ratios / (likelihoods + TINY), departures[actions])
        ratio = jnp.maximum(1 + merged - _add_pairs(priors * ratios), _MIN_LIKELIHOOD_RATIO)
        return total - jnp.log(ratio).sum(0), None

    actions = jnp.pad(chunk.actions, ((1, 1), (0, 0)), constant_values=len(emissions) - 1)
    priors = posterior.priors * chunk.is_live[..., None]
    inputs = priors, posterior.ratios, chunk.symbols, actions[:-1], actions[1:], departures
    return jax.lax.scan(add_step, jnp.zeros((fit.capacity,) * 2, jnp.float32), inputs)[0]


@jax.default_matmul_precision("highest")
def map_states(fit: Fit, mapping: Array, state_count: Array) -> Fit:
    """Adds the counts of state s to those of state t, where the `[S, S']` `mapping` is 1."""
    counts, mapping = to_host((fit.counts, mapping))

    def map_rows(rows: Array) -> Array:
        return mapping.T @ rows

    def map_columns(rows: Array) -> Array:
        return rows @ mapping

    counts = Tables(
        start=map_columns(counts.start),
        transitions=map_rows(map_columns(counts.transitions)),
        first_emissions=map_rows(counts.first_emissions),
        emissions=map_rows(counts.emissions),
        reward_bins=map_rows(counts.reward_bins),
        rewards=map_columns(counts.rewards),
    )
    return Fit(counts, state_count, fit.is_shared)


def merge_states(
    fit: Fit, data: FoldSelection, max_loss: Array, max_states: int, config: SolveConfig
) -> tuple[Fit, Array]:
    """Merges disjoint pairs, cheapest first: up to `max_loss`, and then down to `max_states`.

    Returns:
        The fit, and whether any states were merged.
    """
    tables = estimate_tables(fit, config)
    compute_losses = partial(_compute_merge_losses, fit, tables)
    losses, ratio = sum_posteriors(compute_losses, (fit.capacity,) * 2, fit, tables, data)
    losses, max_loss, old_count = values = to_host((losses, max_loss, fit.state_count))
    xp, indices = get_namespace(values), np.arange(fit.capacity, dtype=np.int32)
    is_active = indices < old_count
    # A longer dataset than the sample supports finer distinctions, so losses are scaled up.
    losses = xp.where(is_active & (indices[:, None] < indices), xp.sqrt(ratio) * losses, np.inf)

    def should_merge(carry: tuple[Array, Array, Array]) -> Array:
        losses, _, state_count = carry
        return losses.min() < xp.where(state_count > max_states, np.inf, max_loss)

    def merge_pair(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        losses, targets, state_count = carry
        kept, removed = divmod(losses.argmin().astype(np.int32), fit.capacity)
        is_used = (indices == kept) | (indices == removed)
        losses = xp.where(is_used | is_used[:, None], np.inf, losses)
        return losses, xp.where(indices == removed, kept, targets), state_count - 1

    initial = losses, xp.asarray(indices), old_count
    _, targets, state_count = run_while(should_merge, merge_pair, initial)
    targets = (xp.cumsum(targets == indices) - 1)[targets]
    mapping = xp.float32((targets[:, None] == indices) & is_active[:, None])
    return map_states(fit, mapping, state_count), state_count < old_count
