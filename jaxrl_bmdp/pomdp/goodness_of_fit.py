"""Tests, on fresh episodes, whether the history predicts what a model does not.

Steps are grouped by the action, the latest symbol and one feature of the earlier history. In each
group, the frequency of each next symbol and the mean reward are compared with the model's mean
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
from jaxrl_bmdp.pomdp.em import SymbolBatch, Tables, infer_states
from jaxrl_bmdp.pomdp.matrices import get_layer, to_dense
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.probability import TINY, einsum, normalise_rows

_MIN_PROBABILITY = 1e-6
_MAX_TABLE_ENTRIES = 2**17


@stored("pomdp.fit_test_config")
@dataclasses.dataclass(frozen=True)
class FitTestConfig:
    """The thresholds of the goodness-of-fit test.

    Attributes:
        tolerance: The error that is accepted in a group: in the probability of a symbol, or in the
            mean reward as a fraction of the range of the rewards.
        false_alarm_probability: The accepted probability of rejecting a model within `tolerance`.
        max_lag: The most steps back at which a symbol or an action is a feature. The other features
            are the step's index, the first symbol, and whether each symbol has occurred.
    """

    tolerance: float = 0.1
    false_alarm_probability: float = 0.001
    max_lag: int = 12


class Predictions(struct.PyTreeNode):
    """What a model expects of each step, given the symbols and actions up to that step's action.

    Attributes:
        symbols: `[N, H, O]` the distribution of the next symbol.
        rewards: `[N, H]` the expected reward.
    """

    symbols: Array
    rewards: Array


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
        return jnp.maximum(self.observation_evidence, self.reward_evidence) > 0


def predict_episodes(model: Model, episodes: Trajectories) -> Predictions:
    """The predictions of `model` for `episodes` with `[N, H + 1]` integer observations."""
    actions = episodes.actions.T
    transitions, first_emissions, emissions = (
        to_dense(table) for table in (model.transitions, model.first_emissions, model.emissions)
    )
    no_evidence = jnp.ones((1, *model.rewards.shape[1:], 1))
    tables = Tables(
        model.start, transitions, first_emissions, emissions, no_evidence, model.rewards
    )
    symbols = episodes.observations.T
    batch = SymbolBatch(symbols, actions, episodes.rewards.T, 0 * actions, jnp.ones(()))
    priors = infer_states(tables, batch).priors

    def predict_step(layer: Array) -> Predictions:
        action, previous_action = actions[layer], actions[layer - 1]
        likelihoods = model.emission(layer).mT[previous_action, symbols[layer]]
        beliefs = normalise_rows(priors[layer] * (likelihoods + TINY**0.5))
        by_action = einsum("ns,aso->nao", priors[layer + 1], model.emission(layer + 1))
        rewards = (beliefs * get_layer(model.rewards, layer)[action]).sum(-1)
        return Predictions(by_action[jnp.arange(len(action)), action], rewards)

    by_step = jax.lax.map(predict_step, jnp.arange(len(actions)))
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), by_step)


def _list_features(symbols: Array, actions: Array, symbol_count: int, max_lag: int) -> Array:
    """`[F, N, H]` integer features of the history, for `[N, H]` `symbols` and `actions`."""
    steps = jnp.arange(actions.shape[1])
    earlier_steps = steps - jnp.arange(1, min(max_lag, len(steps) - 1) + 1)[:, None]
    lagged = [
        jnp.where(earlier_steps >= 0, values[:, earlier_steps] + 1, 0).swapaxes(0, 1)
        for values in (symbols, actions)
    ]
    has_occurred = jax.lax.cummax(jnp.int32(symbols == jnp.arange(symbol_count)[:, None, None]), 2)
    others = jnp.stack(jnp.broadcast_arrays(0 * steps, steps, symbols[:, :1]))
    return jnp.concatenate([others, *lagged, has_occurred])


def _compute_evidence(sums: Array, tolerance: float) -> tuple[Array, Array]:
    """The largest evidence for each of K targets, and the number of groups that have a step.

    Args:
        sums: `[G, 1 + 2 K]` each group's size, summed targets and summed predictions.
    """
    sizes = sums[:, :1]
    observed, predicted = jnp.split(jnp.clip(sums[:, 1:] / (sizes + TINY), 0, 1), 2, axis=1)
    nearest = jnp.clip(observed, predicted - tolerance, predicted + tolerance)
    nearest = jnp.clip(nearest, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    divergence = xlogy(observed, observed / nearest)
    divergence += xlogy(1 - observed, (1 - observed) / (1 - nearest))
    return (sizes * divergence).max(0), (sizes > 0).sum()


def assess_predictions(
    predictions: Predictions,
    episodes: Trajectories,
    num_actions: int,
    mask: ArrayLike = True,
    config: FitTestConfig = FitTestConfig(),
) -> FitTest:
    """Tests `predictions` on `episodes` that the model was not fitted to.

    Args:
        episodes: With `[N, H + 1]` integer observations; for real ones, their cells.
        mask: `[N]` which episodes to use.
    """
    symbol_count, actions = predictions.symbols.shape[-1], episodes.actions
    symbols, mask = episodes.observations[:, :-1], jnp.reshape(mask, (-1, 1))
    rewards = jnp.stack([episodes.rewards, predictions.rewards])
    low = rewards.min(where=mask, initial=jnp.inf)
    high = rewards.max(where=mask, initial=-jnp.inf)
    # The second term keeps rounding error in constant rewards from filling the range.
    scaled = ((rewards - low) / (high - low + 1e-3 * jnp.abs(high) + TINY))[..., None]
    next_symbols = jax.nn.one_hot(episodes.observations[:, 1:], symbol_count)
    columns = jnp.ones_like(scaled[0]), next_symbols, scaled[0], predictions.symbols, scaled[1]
    rows = jnp.where(mask[..., None], jnp.concatenate(columns, -1), 0)
    # Feature values past `value_count` share groups, which costs power but not validity.
    value_count = _MAX_TABLE_ENTRIES // (symbol_count * num_actions * rows.shape[-1])
    value_count = min(max(value_count, 2), max(symbol_count, num_actions, actions.shape[1]) + 1)

    def assess_feature(feature: Array) -> tuple[Array, Array]:
        sums = jnp.zeros((symbol_count, num_actions, value_count, rows.shape[-1]), rows.dtype)
        sums = scatter_add(sums, (symbols, actions, feature % value_count), rows)
        # Groups that pool the latest symbols are larger, and so detect smaller errors.
        sums = jnp.concatenate([sums, sums.sum(0, keepdims=True)])
        return _compute_evidence(sums.reshape(-1, rows.shape[-1]), config.tolerance)

    features = _list_features(symbols, actions, symbol_count, config.max_lag)
    evidence, group_counts = jax.lax.map(assess_feature, features)
    test_count = 2.0 * (symbol_count + 1) * jnp.maximum(group_counts.sum(), 1)
    evidence -= jnp.log(test_count / config.false_alarm_probability)
    evidence = evidence.astype(jnp.float32)
    return FitTest(evidence[:, :-1].max(), evidence[:, -1].max(), evidence[-symbol_count:].max(1))
