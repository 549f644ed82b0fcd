"""Starting points for EM that may leave its local optimum: restarts, and states split in two."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp.pomdp.em import Tables
from jaxrl_bmdp.pomdp.goodness_of_fit import FitTest
from jaxrl_bmdp.pomdp.probability import normalise_rows
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.solve.fitting import Fit

_SMOOTHING = 0.02
_MARKED_NOISE = 0.3


def _create_restart(fit: Fit) -> Fit:
    """One state for each of the most frequent symbols, with uniform transitions."""
    counts = fit.counts
    frequencies = counts.emissions.sum((0, 1, 2)) + counts.first_emissions.sum(0)
    state_count = jnp.clip((frequencies > 0.5).sum(dtype=jnp.int32), 1, fit.capacity // 2)
    ranks = (frequencies > frequencies[:, None] - 1e-3 * jnp.tri(len(frequencies), k=-1)).sum(1)
    is_active = jnp.arange(fit.capacity) < state_count
    emissions = 4 * (ranks == jnp.arange(fit.capacity)[:, None]) + normalise_rows(frequencies)
    shares = jnp.float32(is_active) / state_count
    emissions = frequencies.sum() * shares[:, None] * normalise_rows(emissions)
    reward_bins = counts.reward_bins.sum(2, keepdims=True) * shares[:, None]
    counts = Tables(
        start=counts.start.sum() * shares,
        transitions=reward_bins.sum(-1, keepdims=True) * shares,
        first_emissions=emissions,
        emissions=jnp.broadcast_to(emissions, counts.emissions.shape),
        reward_bins=reward_bins,
        rewards=counts.rewards.sum(2, keepdims=True) * shares,
    )
    return Fit(counts, state_count, fit.is_shared)


def split_states(key: Array, fit: Fit, marker: Array, config: SolveConfig) -> Fit:
    """Copies as many states as there are spare ones, and perturbs the counts.

    Transitions mostly lead from a copy to a copy, and from an original to an original. That adds
    one bit of memory, so EM sees the correlation of events that are many steps apart.

    Args:
        marker: `[O]` one-hot, if the bit is to record whether that symbol has occurred. If it is
            all zero, the bit starts at random.
    """
    counts, indices, has_marker = fit.counts, jnp.arange(fit.capacity), marker.any()
    ends = np.cumsum([fit.capacity, len(marker), counts.reward_bins.shape[-1], 1, 1, 1])
    # One sample supplies every perturbation, because each is expensive to compile.
    shape = (*counts.rewards.shape[1:], ends[-1])
    normals = jax.random.normal(make_philox_key(key), shape, jnp.float32)
    factors = jnp.exp(jnp.where(has_marker, _MARKED_NOISE, 1) * normals)
    by_state, by_symbol, by_bin, by_start, *_ = jnp.split(factors, ends[:-1], -1)

    priorities = (fit.occurrences + 1) ** 0.5 * jnp.exp(normals[0, :, -2])
    order = jnp.argsort(-priorities * fit.is_active)
    state_count = jnp.minimum(2 * fit.state_count, fit.capacity)
    is_active = indices < state_count
    parents = jnp.where(fit.is_active, indices, order[indices - fit.state_count])
    is_split = ((parents[:, None] == parents) & is_active).sum(1) > 1
    shares = is_active / jnp.float32(1 + is_split)
    is_original, is_copy = is_split & fit.is_active, is_split & ~fit.is_active

    low, high = config.persistence
    log_odds = jnp.where(
        has_marker, high, low + (high - low) * jax.nn.sigmoid(2 * normals[0, 0, -1])
    )
    leak = jax.nn.sigmoid(-log_odds)

    def route_bit(bit: Array, emissions: Array) -> Array:
        """`[..., S]` each next state's share of its parent, given the probability of the bit."""
        bit = bit + (1 - bit) * (normalise_rows(emissions) * marker).sum(-1)[..., parents]
        return jnp.where(is_copy, bit, jnp.where(is_original, 1 - bit, 1)) * is_active

    def perturb_rows(rows: Array, factors: Array) -> Array:
        rows = jnp.take(rows, parents, axis=-2)
        totals = shares[:, None] * rows.sum(-1, keepdims=True)
        marginal = normalise_rows(rows.sum(-2, keepdims=True))
        return totals * normalise_rows((normalise_rows(rows) + _SMOOTHING * marginal) * factors)

    unset_bit = jnp.where(has_marker, leak, 0.5)
    bits = jnp.where(is_copy, 1 - leak, jnp.where(is_original, leak, unset_bit))[:, None]
    start = counts.start[parents] * route_bit(unset_bit, counts.first_emissions) * by_start[0, :, 0]
    by_state *= route_bit(bits, counts.emissions[0, :, None])
    by_symbol = by_symbol[0] * (1 - (1 - leak) * is_original[:, None] * marker)
    counts = Tables(
        start=counts.start.sum() * normalise_rows(start),
        transitions=perturb_rows(counts.transitions[..., parents] * is_active, by_state),
        first_emissions=perturb_rows(counts.first_emissions, by_symbol),
        emissions=perturb_rows(counts.emissions, by_symbol),
        reward_bins=perturb_rows(counts.reward_bins, by_bin),
        rewards=counts.rewards[..., parents] * shares,
    )
    return Fit(counts, state_count, fit.is_shared)


@jit
def propose_fit(
    key: Array, fit: Fit, fit_test: FitTest, is_restart: Array, config: SolveConfig
) -> Fit:
    """Splits the states of `fit` or of a restart, by a marker that `fit_test` favours or none."""
    evidence = fit_test.memory_evidence - fit_test.memory_evidence.min()
    uniforms = jax.random.uniform(make_philox_key(key, 3), (len(evidence) + 1,), jnp.float32)
    marker = jnp.arange(len(evidence)) == ((evidence + 1) * uniforms[1:]).argmax()
    marker &= uniforms[0] < jnp.where(fit_test.is_rejected, *config.marker_probabilities[::-1])
    fit = jax.lax.cond(is_restart, _create_restart, lambda fit: fit, fit)
    return split_states(key, fit, marker, config)
