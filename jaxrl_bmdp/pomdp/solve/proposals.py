"""Starting points for EM that may leave its local optimum: restarts, and states split in two.

They only rearrange one model's counts, so a plain call computes them with NumPy.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import apply_if, get_namespace, to_host
from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp.pomdp.em import Tables
from jaxrl_bmdp.pomdp.goodness_of_fit import FitTest
from jaxrl_bmdp.pomdp.probability import normalise_rows
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.solve.fitting import Fit

_SMOOTHING = 0.02
_MARKED_NOISE = 0.3
# The range of the log odds that a split state's bit is kept for one step.
_PERSISTENCE = 1.0, 5.0


def _create_restart(fit: Fit) -> Fit:
    """One state for each of the most frequent symbols, with uniform transitions."""
    xp, counts, indices = get_namespace(fit), fit.counts, np.arange(fit.capacity)
    frequencies = counts.emissions.sum((0, 1, 2)) + counts.first_emissions.sum(0)
    state_count = xp.clip((frequencies > 0.5).sum(dtype=np.int32), 1, fit.capacity // 2)
    ranks = (frequencies > frequencies[:, None] - 1e-3 * np.tri(len(frequencies), k=-1)).sum(1)
    emissions = 4 * (ranks == indices[:, None]) + normalise_rows(frequencies)
    shares = (indices < state_count) / state_count
    emissions = frequencies.sum() * shares[:, None] * normalise_rows(emissions)
    reward_bins = counts.reward_bins.sum(2, keepdims=True) * shares[:, None]
    counts = Tables(
        start=counts.start.sum() * shares,
        transitions=reward_bins.sum(-1, keepdims=True) * shares,
        first_emissions=emissions,
        emissions=xp.broadcast_to(emissions, counts.emissions.shape),
        reward_bins=reward_bins,
        rewards=counts.rewards.sum(2, keepdims=True) * shares,
    )
    return Fit(jax.tree.map(xp.float32, counts), state_count, fit.is_shared)


def _split_states(fit: Fit, marker: Array, normals: Array) -> Fit:
    """Copies as many states as there are spare ones, and perturbs the counts.

    Transitions mostly lead from a copy to a copy, and from an original to an original. That adds
    one bit of memory, so EM sees the correlation of events that are many steps apart.

    Args:
        marker: `[O]` one-hot, if the bit is to record whether that symbol has occurred. If it is
            all zero, the bit starts at random.
        normals: `[A, S, S + O + B + 3]` standard normal samples.
    """
    xp, counts, has_marker = get_namespace((fit, marker, normals)), fit.counts, marker.any()
    ends = np.cumsum([fit.capacity, len(marker), counts.reward_bins.shape[-1], 1])
    factors = xp.exp(xp.where(has_marker, _MARKED_NOISE, 1) * normals)
    by_state, by_symbol, by_bin, by_start, _ = xp.split(factors, ends, -1)

    indices = np.arange(fit.capacity)
    priorities = (fit.occurrences + 1) ** 0.5 * xp.exp(normals[0, :, -2])
    order = xp.argsort(-priorities * fit.is_active, stable=True)
    state_count = xp.minimum(2 * fit.state_count, fit.capacity)
    is_active = indices < state_count
    parents = xp.where(fit.is_active, indices, order[indices - fit.state_count])
    is_split = ((parents[:, None] == parents) & is_active).sum(1) > 1
    shares = is_active / (1 + is_split)
    is_original, is_copy = is_split & fit.is_active, is_split & ~fit.is_active

    low, high = _PERSISTENCE
    log_odds = low + (high - low) * xp.where(has_marker, 1, (1 + xp.tanh(normals[0, 0, -1])) / 2)
    leak = 1 / (1 + xp.exp(log_odds))

    def route_bit(bit: Array, emissions: Array) -> Array:
        """`[..., S]` each next state's share of its parent, given the probability of the bit."""
        bit = bit + (1 - bit) * (normalise_rows(emissions) * marker).sum(-1)[..., parents]
        return xp.where(is_copy, bit, xp.where(is_original, 1 - bit, 1)) * is_active

    def perturb_rows(rows: Array, factors: Array) -> Array:
        rows = rows[..., parents, :]
        totals = shares[:, None] * rows.sum(-1, keepdims=True)
        marginal = normalise_rows(rows.sum(-2, keepdims=True))
        return totals * normalise_rows((normalise_rows(rows) + _SMOOTHING * marginal) * factors)

    unset_bit = xp.where(has_marker, leak, 0.5)
    bits = xp.where(is_copy, 1 - leak, xp.where(is_original, leak, unset_bit))[:, None]
    start = counts.start[parents] * route_bit(unset_bit, counts.first_emissions) * by_start[0, :, 0]
    by_state = by_state * route_bit(bits, counts.emissions[0, :, None])
    by_symbol = by_symbol[0] * (1 - (1 - leak) * is_original[:, None] * marker)
    counts = Tables(
        start=counts.start.sum() * normalise_rows(start),
        transitions=perturb_rows(counts.transitions[..., parents] * is_active, by_state),
        first_emissions=perturb_rows(counts.first_emissions, by_symbol),
        emissions=perturb_rows(counts.emissions, by_symbol),
        reward_bins=perturb_rows(counts.reward_bins, by_bin),
        rewards=counts.rewards[..., parents] * shares,
    )
    return Fit(jax.tree.map(xp.float32, counts), state_count, fit.is_shared)


@jit
def _sample_noise(key: Array, index: Array, counts: Tables) -> tuple[Array, Array]:
    """`[O + 2]` uniform samples, and the `normals` of `_split_states`, for round `index`."""
    _, num_actions, capacity, symbol_count = counts.emissions.shape
    shape = num_actions, capacity, capacity + symbol_count + counts.reward_bins.shape[-1] + 3
    # The non-negative streams of `key` are those of the episodes.
    uniform_key, normal_key = (make_philox_key(key, -2 * index - stream) for stream in (1, 2))
    uniforms = jax.random.uniform(uniform_key, (symbol_count + 2,), jnp.float32)
    return uniforms, jax.random.normal(normal_key, shape, jnp.float32)


def propose_fit(
    key: Array, index: Array, fit: Fit, fit_test: FitTest, is_restart: Array, config: SolveConfig
) -> tuple[Fit, Array]:
    """Splits the states of `fit` or of a restart, by a marker that `fit_test` favors or none.

    Returns:
        The proposal of round `index`, and the most likelihood that a merge of its states may lose.
    """
    uniforms, normals = to_host(_sample_noise(key, index, fit.counts))
    xp, symbols = get_namespace((uniforms, fit_test, config)), np.arange(len(uniforms) - 2)
    evidence = fit_test.memory_evidence[symbols]
    marker = symbols == ((evidence - evidence.min() + 1) * uniforms[2:]).argmax()
    marker &= uniforms[0] < xp.where(fit_test.is_rejected, *config.marker_probabilities[::-1])
    fit, (low, high) = apply_if(is_restart, _create_restart, to_host(fit)), config.merge_loss
    return _split_states(fit, marker, normals), xp.float32(low * (high / low) ** uniforms[1])
