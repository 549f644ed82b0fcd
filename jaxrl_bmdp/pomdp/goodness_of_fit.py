"""Tests, on fresh episodes, whether the history predicts what a model does not.

Steps are grouped by the action, one feature of the history, and the latest symbol, the step's index
or neither. The features are the symbol and the action at each lag, the first symbol, and whether
each symbol has occurred.

In each group, the frequency of each next symbol and the mean reward are compared with the mean
prediction. The evidence is the exponent of the Chernoff bound, less a Bonferroni correction.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.scipy.special import xlogy
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.matrices import get_layer
from jaxrl_bmdp.pomdp.measurement import RewardScale
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.probability import TINY, einsum, normalise_rows
from jaxrl_bmdp.pomdp.termination import get_live_mask, replace_ended_observations

_MAX_TABLE_ENTRIES = 2**17


@stored("pomdp.fit_test_config")
@dataclasses.dataclass(frozen=True)
class FitTestConfig:
    """The thresholds of the goodness-of-fit test.

    Attributes:
        tolerance: The error that is accepted in a group: in the probability of a symbol, or in the
            mean reward as a fraction of the range of the rewards that the policy gets. It is also
            the accepted error in the policy's value, as a fraction of its gain.
        false_alarm_probability: The accepted probability of rejecting a model within `tolerance`.
    """

    tolerance: float = 0.1
    false_alarm_probability: float = 0.001


@stored("pomdp.fit_test")
class FitTest(struct.PyTreeNode):
    """The evidence against a model, in nats above the threshold. A positive value rejects it.

    Attributes:
        observation_evidence, reward_evidence: The largest over all groups.
        memory_evidence: `[O]` the largest over the groups that depend on whether each symbol has
            occurred. It shows what the model fails to remember.
    """

    observation_evidence: Array
    reward_evidence: Array
    memory_evidence: Array

    @property
    def is_rejected(self) -> Array:
        return (self.observation_evidence > 0) | (self.reward_evidence > 0)


def _predict_outcomes(model: Model, episodes: Trajectories) -> tuple[Array, Array]:
    """`[H, N, O]` the distribution of each next symbol, and `[H, N]` each expected reward."""

    def condition_beliefs(priors: Array, likelihoods: Array) -> Array:
        return normalise_rows(priors * (likelihoods + TINY**0.5))

    def predict_step(beliefs: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple]:
        layer, actions, next_symbols = inputs
        mask = jax.nn.one_hot(actions, model.num_actions, dtype=beliefs.dtype)[..., None]
        emissions, joints = get_layer(model.emissions, layer), mask * beliefs[:, None]
        priors = einsum("nas,ast->nt", joints, get_layer(model.transitions, layer))
        symbols = einsum("nas,aso->no", mask * priors[:, None], emissions)
        rewards = (joints * get_layer(model.rewards, layer)).sum((1, 2))
        return condition_beliefs(priors, emissions.mT[actions, next_symbols]), (symbols, rewards)

    symbols = episodes.observations.T
    first = condition_beliefs(model.start, model.first_emissions.T[symbols[0]])
    inputs = jnp.arange(model.horizon), episodes.actions.T, symbols[1:]
    return jax.lax.scan(predict_step, first, inputs)[1]


def _compute_feature(index: Array, symbols: Array, actions: Array, symbol_count: int) -> Array:
    """`[H, N]` feature `index`: each symbol's occurrence, the first symbol, then lag by lag."""
    steps, offset = jnp.arange(len(actions))[:, None], index - symbol_count
    earlier_steps = jnp.where(offset == 0, 0 * steps, steps - (offset + 1) // 2)
    values = jnp.where(offset % 2 == 0, symbols, actions)[earlier_steps[:, 0]]
    has_occurred = steps >= jnp.where(symbols == index, steps, len(steps)).min(0)
    return jnp.where(offset < 0, has_occurred, jnp.where(earlier_steps < 0, 0, values + 1))


def _compute_evidence(sums: Array, spans: Array, tolerance: float) -> Array:
    """`[..., K]` the evidence, from `[..., 1 + 2 K]` sums of 1, the targets and the predictions.

    Args:
        spans: The unit of `tolerance` for the last target, which is the reward. For a predicted
            penalty, the unit is the size of that penalty.
    """
    sizes = sums[..., :1]
    observed, predicted = jnp.split(jnp.clip(sums[..., 1:] / (sizes + TINY), 0, 1), 2, axis=-1)
    is_reward = jnp.arange(observed.shape[-1]) == observed.shape[-1] - 1
    tolerances = tolerance * jnp.where(is_reward, jnp.maximum(spans, 1 - predicted), 1)
    nearest = jnp.clip(observed, predicted - tolerances, predicted + tolerances)
    nearest = jnp.clip(nearest, 1e-6, 1 - 1e-6)
    divergence = xlogy(observed, observed / nearest)
    return sizes * (divergence + xlogy(1 - observed, (1 - observed) / (1 - nearest)))


def assess_model(
    model: Model,
    episodes: Trajectories,
    scale: RewardScale,
    config: FitTestConfig,
    mask: ArrayLike = True,
    max_lag: ArrayLike | None = None,
) -> FitTest:
    """Tests the dense `model` on `episodes` that it was not fitted to.

    Args:
        episodes: With `[N, H + 1]` integer observations; for real ones, their cells.
        mask: `[N]` which episodes to use.
        max_lag: The largest lag of a feature. By default there is no limit.
    """
    horizon, num_actions, symbol_count = model.horizon, model.num_actions, model.num_observations
    episodes = replace_ended_observations(episodes, symbol_count - 1)
    predicted_symbols, predicted_rewards = _predict_outcomes(model, episodes)
    symbols, actions = episodes.observations.T, episodes.actions.T
    # Only the actions that can be penalized need a range that contains the penalty.
    ranges = scale.maximum - jnp.maximum(scale.minima, scale.floor)
    rewards = jnp.maximum(jnp.stack([episodes.rewards.T, predicted_rewards]), scale.floor)
    scaled = (1 - (scale.maximum - rewards) / ranges[actions])[..., None]

    next_symbols = jax.nn.one_hot(symbols[1:], symbol_count)
    columns = jnp.ones_like(scaled[0]), next_symbols, scaled[0], predicted_symbols, scaled[1]
    is_used = get_live_mask(episodes).T[:-1] & mask
    rows = jnp.where(is_used[..., None], jnp.concatenate(columns, -1), 0).astype(jnp.float32)
    # Feature values past `value_count` share groups, which costs power but not validity.
    value_count = _MAX_TABLE_ENTRIES // (symbol_count * num_actions * rows.shape[-1])
    value_count = min(max(value_count, 2), max(symbol_count, num_actions) + 1)
    steps = symbol_count + jnp.arange(horizon)[:, None]
    contexts = jnp.stack(jnp.broadcast_arrays(symbols[:-1], steps))

    def assess_feature(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        values = _compute_feature(index, symbols[:-1], actions, symbol_count) % value_count
        shape = symbol_count + horizon, num_actions, value_count, rows.shape[-1]
        sums = scatter_add(jnp.zeros(shape, rows.dtype), (contexts, actions, values), rows)
        # Groups that pool the latest symbols are larger, and so detect smaller errors.
        sums = jnp.concatenate([sums, sums[:symbol_count].sum(0, keepdims=True)])
        evidence = _compute_evidence(sums, scale.span / ranges[:, None, None], config.tolerance)
        is_row = jnp.arange(symbol_count + 1)[:, None] == jnp.minimum(index, symbol_count)
        group_count = totals[1] + (sums[..., 0] > 0).sum(dtype=jnp.float32)
        return jnp.maximum(totals[0], is_row * jnp.float32(evidence.max((0, 1, 2)))), group_count

    lag_count = horizon - 1 if max_lag is None else jnp.minimum(max_lag, horizon - 1)
    initial = jnp.zeros((symbol_count + 1,) * 2, jnp.float32), jnp.float32(1)
    evidence, group_count = jax.lax.fori_loop(
        0, symbol_count + 1 + 2 * lag_count, assess_feature, initial
    )
    evidence -= jnp.log(2 * (symbol_count + 1) * group_count / config.false_alarm_probability)
    return FitTest(evidence[:, :-1].max(), evidence[:, -1].max(), evidence[:-1].max(1))
