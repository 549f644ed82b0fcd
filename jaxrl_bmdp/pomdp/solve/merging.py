"""Merges the states whose difference adds little likelihood."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp.pomdp.em import SymbolBatch, Tables, infer_states
from jaxrl_bmdp.pomdp.probability import TINY, einsum
from jaxrl_bmdp.pomdp.solve.buffer import FoldSelection
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.solve.fitting import Fit

_MIN_LIKELIHOOD_RATIO = 1e-6
_MIN_WEIGHT = 1e-3


def _add_pairs(values: Array) -> Array:
    """`[N, S, S]` the sum of each pair of `[N, S]` values."""
    return values[:, None] + values[..., None]


def compute_merge_losses(
    fit: Fit, tables: Tables, data: FoldSelection, config: SolveConfig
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

    def compute_losses(chunk: SymbolBatch) -> Array:
        posterior = infer_states(tables, chunk)
        actions = jnp.pad(chunk.actions, ((1, 1), (0, 0)), constant_values=len(emissions) - 1)
        priors = posterior.priors * chunk.weights[:, None]
        inputs = priors, posterior.ratios, chunk.symbols, actions[:-1], actions[1:], departures
        return jax.lax.scan(add_step, jnp.zeros((fit.capacity,) * 2, jnp.float32), inputs)[0]

    # A longer dataset than the sample supports finer distinctions, so losses are scaled up.
    scale = jnp.sqrt(jnp.maximum(jnp.float32(data.chunk_count) / config.merge_chunks, 1))
    return scale * data.sum_chunks(compute_losses, data.size, config.merge_chunks)


def map_states(fit: Fit, mapping: Array, state_count: ArrayLike) -> Fit:
    """Adds the counts of state s to those of state t, where the `[S, S']` `mapping` is 1."""
    counts = fit.counts

    def map_rows(rows: Array) -> Array:
        return einsum("...so,st->...to", rows, mapping)

    def map_columns(rows: Array) -> Array:
        return einsum("...s,st->...t", rows, mapping)

    counts = Tables(
        start=map_columns(counts.start),
        transitions=map_rows(map_columns(counts.transitions)),
        first_emissions=map_rows(counts.first_emissions),
        emissions=map_rows(counts.emissions),
        reward_bins=map_rows(counts.reward_bins),
        rewards=map_columns(counts.rewards),
    )
    return Fit(counts, jnp.asarray(state_count, jnp.int32), fit.is_shared)


@jit
def merge_states(
    fit: Fit,
    tables: Tables,
    data: FoldSelection,
    max_loss: Array,
    max_states: ArrayLike,
    config: SolveConfig,
) -> tuple[Fit, Array]:
    """Merges disjoint pairs, cheapest first: up to `max_loss`, and then down to `max_states`.

    Returns:
        The fit, and whether any states were merged.
    """
    indices = jnp.arange(fit.capacity, dtype=jnp.int32)
    is_pair = fit.is_active & (indices[:, None] < indices)
    losses = jnp.where(is_pair, compute_merge_losses(fit, tables, data, config), jnp.inf)

    def should_merge(carry: tuple[Array, Array, Array]) -> Array:
        losses, _, state_count = carry
        return losses.min() < jnp.where(state_count > max_states, jnp.inf, max_loss)

    def merge_pair(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        losses, targets, state_count = carry
        kept, removed = jnp.divmod(losses.argmin().astype(jnp.int32), fit.capacity)
        is_used = (indices == kept) | (indices == removed)
        losses = jnp.where(is_used | is_used[:, None], jnp.inf, losses)
        return losses, jnp.where(indices == removed, kept, targets), state_count - 1

    initial = losses, indices, fit.state_count
    _, targets, state_count = jax.lax.while_loop(should_merge, merge_pair, initial)
    targets = (jnp.cumsum(targets == indices) - 1)[targets]
    mapping = jnp.float32((targets[:, None] == indices) & fit.is_active[:, None])
    return map_states(fit, mapping, state_count), state_count < fit.state_count
