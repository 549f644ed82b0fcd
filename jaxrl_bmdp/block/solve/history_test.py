"""Tests whether the past predicts what the current code does not."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp.block.solve.assessment import PolicyValues
from jaxrl_bmdp.block.solve.buffer import EncodedEpisodes, ReplayBuffer
from jaxrl_bmdp.representation.features import multiply
from jaxrl_bmdp.representation.indexing import get_buckets, hash_integers

_MIN_Z_SCORE = 6.0
_MIN_DEVIATION = 1e-3
MAX_CONTINUOUS_ENTRIES = 64


@jit
def measure_history_effect(
    episodes: EncodedEpisodes, policy: PolicyValues, weights: Array, reward_range: Array
) -> tuple[Array, Array]:
    """The standard deviation of the return that one earlier step explains, and at which layer.

    In a Block MDP, the temporal-difference errors of steps with the same code and action are
    uncorrelated, whatever came before. This groups the steps that also share an earlier code and
    action: at each lag, in each layer, or with the rarest code so far. The result is 0 unless the
    errors within groups are significantly correlated.

    Args:
        weights: `[H]` the weight of each layer's reward in the return.
    """
    horizon, layers = len(weights), jnp.arange(len(weights))
    codes, actions, is_tested = episodes.codes[:, :-1], episodes.actions, episodes.is_counted[:, 1:]
    cells, size = (layers, codes, actions), 2 * codes.size

    def sum_by_index(shape: tuple[int, ...], index: Any, *columns: Array) -> Array:
        return scatter_add(jnp.zeros((*shape, len(columns)), "f4"), index, jnp.stack(columns, -1))

    next_values = policy.values[layers + 1, episodes.codes[:, 1:]]
    next_values *= (layers + 1 < horizon) & ~episodes.is_terminal
    errors = weights * episodes.rewards + next_values - policy.action_values[cells]
    errors = jnp.where(is_tested & (reward_range > 0), errors / reward_range, 0)
    # What depends on the layer alone is no effect of the history.
    sums = sum_by_index(policy.action_values.shape, cells, errors, is_tested)[cells]
    errors = is_tested * (errors - sums[..., 0] / sums[..., 1].clip(1))
    # Each code and action gets unit variance, so that no penalty dominates or overflows the sums.
    sums = sum_by_index(policy.action_values.shape[1:], cells[1:], errors**2, is_tested)
    deviations = jnp.sqrt(sums[..., 0] / sums[..., 1].clip(1))[cells[1:]] + _MIN_DEVIATION
    errors /= deviations

    steps, frequencies = hash_integers(codes, actions), jnp.uint32(sums[..., 1].sum(1))
    rarest = jax.lax.cummin(frequencies[codes] << 6 | jnp.uint32(codes) % 64, axis=1)

    def test_context(index: Array) -> Array:
        """Index 0 is the rarest code, 1 to H - 1 are lags, and the rest are layers."""
        sources = jnp.where(index < horizon, layers - jnp.maximum(index, 1), index - horizon)
        mask = jnp.float32(is_tested & (sources >= 0) & (sources < layers))
        contexts = jnp.where(index == 0, rarest, steps)[:, sources]
        groups, masked = get_buckets(hash_integers(steps, contexts), size), errors * mask
        table = sum_by_index((size,), groups, mask, masked, masked**2)[groups]
        rows, sums, squares = jnp.moveaxis(table, -1, 0)
        products = masked * (sums - masked)
        terms = [
            products,
            2 * masked**2 * (squares - masked**2),
            deviations**2 * products / (rows - 1).clip(1),
        ]
        return jnp.stack(terms).sum(1)

    by_layer = jax.lax.map(test_context, jnp.arange(2 * horizon - 1))
    products, variances, explained = by_layer.sum(2).T
    explained *= products > _MIN_Z_SCORE * jnp.sqrt(variances.clip(0))
    effect = jnp.sqrt(explained.max().clip(0) / (episodes.lengths >= 0).sum(dtype=jnp.float32))
    return reward_range * effect, by_layer[explained.argmax(), 2].argmax().astype(jnp.int32)


@jit(static_argnames=("num_codes", "num_actions"))
def has_continuous_states(buffer: ReplayBuffer, num_codes: int, num_actions: int) -> Array:
    """Whether the step before predicts an observation better than the observation's own code does.

    The prediction is linear. Its squared errors are summed over directions that each have unit
    variance within codes. One direction of observation noise adds about 1, and the jumps of a
    discrete state add far more, whatever distractors persist beside them.
    """
    episodes, is_played = buffer.episodes, buffer.episodes.is_observed[:, 1:].reshape(-1, 1)
    observations = jnp.float32(buffer.observations.reshape(*episodes.codes.shape, -1))
    observations -= observations[0, 0]
    before, after = (
        jax.lax.collapse(observations[:, s], 0, 2) for s in (slice(-1), slice(1, None))
    )

    def solve_normal_equations(inputs: Array, targets: Array) -> Array:
        gram = multiply(inputs.T, inputs)
        ridge = jnp.diag(1e-5 * jnp.diag(gram) + 1e-20)
        return jnp.linalg.solve(gram + ridge, targets)

    actions = jax.nn.one_hot(episodes.actions.ravel(), num_actions, dtype=jnp.float32)
    inputs, after = jnp.hstack([before, actions]) * is_played, after * is_played
    errors = after - multiply(inputs, solve_normal_equations(inputs, multiply(inputs.T, after)))
    codes, rows = episodes.codes[:, 1:].ravel(), jnp.hstack([after, jnp.float32(is_played)])
    sums = scatter_add(jnp.zeros((num_codes, rows.shape[1]), jnp.float32), codes, rows)
    residuals = after - (sums[:, :-1] / sums[:, -1:].clip(1))[codes] * is_played
    ratios = solve_normal_equations(residuals, multiply(errors.T, errors))
    return (jnp.trace(ratios) < 0.5) & residuals.any()
