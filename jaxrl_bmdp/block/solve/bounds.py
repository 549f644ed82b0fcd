"""The policy of a model estimate, and bounds on its value and regret."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp.block.solve.config import SolveConfig
from jaxrl_bmdp.block.solve.counts import ModelEstimate, TransitionCounts
from jaxrl_bmdp.core.measurement import ValueBounds
from jaxrl_bmdp.core.tabular import argmax_with_tolerance, compute_expectation
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.indexing import hash_integers

_SAMPLED_PLANS = 7
_NOISE_ROWS = 4096
_EXTREMES = ((jnp.min, jnp.inf), (jnp.max, -jnp.inf))
_MIN_GAIN = 0.01  # Of the gain over uniform actions, for tasks where a constant action is optimal.


@stored("solve.assessment")
class Assessment(struct.PyTreeNode):
    """What the data show about the best policy.

    Attributes:
        plans: `[P, H, K]` the policy's actions, then the optimal actions of perturbed models.
        values: `[H, K]` the policy's estimated values.
        gain: The policy's estimated advantage over uniform and constant actions.
        hindsight_gain: A bound on what the knowledge of each outcome in advance would add. No
            finer representation can add more.
        has_reward: Whether two different rewards were ever seen in one layer.
        test_episodes: The episodes that have followed `plans`, or earlier ones of a similar value.
    """

    plans: Array
    values: Array
    bounds: ValueBounds
    gain: Array
    hindsight_gain: Array
    has_reward: Array
    test_episodes: Array

    @classmethod
    def create(cls, horizon: int, capacity: int) -> Assessment:
        """The assessment of no data, for `capacity` codes."""
        zero, values = jnp.float32(0), jnp.zeros((horizon, capacity), jnp.float32)
        plans = jnp.zeros((1 + _SAMPLED_PLANS, *values.shape), jnp.int32)
        bounds = ValueBounds(*jnp.float32([-jnp.inf, jnp.inf, jnp.inf, jnp.inf]))
        return cls(plans, values, bounds, zero, zero, jnp.bool(False), jnp.int32(0))


class _LayerSummary(struct.PyTreeNode):
    """The policy in one layer.

    Attributes:
        actions: `[K]`.
        values: `[K]` its values, with unseen outcomes at `lowest`.
        errors: `[K, A]` the standard error of each action value.
        lowest: The lowest value of any action that was tried in the layer.
        highest: The highest.
    """

    actions: Array
    values: Array
    errors: Array
    lowest: Array
    highest: Array


def _plan_pessimistically(estimate: ModelEstimate, unseen: Array) -> _LayerSummary:
    """Plans with every action value lowered by its standard error, and by unseen outcomes.

    One standard error cancels an outcome that was seen once, such as a misclassified observation.
    """
    model = estimate.model

    def back_up(later: Array, layer: tuple[Array, ...]) -> tuple[Array, _LayerSummary]:
        probabilities, rewards, variances, visits, layer_visits, unseen = layer
        # Column 0 holds the penalized values, and column 1 the plain values of the same policy.
        targets = rewards[:, None] + later[model.successors]
        means = model.sum_by_pair(probabilities[:, None] * targets)
        squares = (targets - means.reshape(-1, 2)[model.pairs]) ** 2 + variances[:, None]
        squares = model.sum_by_pair(probabilities[:, None] * squares)
        errors = jnp.sqrt(squares / jnp.maximum(visits - 1, 1)[..., None])
        means = means.at[..., 0].add(-errors[..., 0])
        tried = layer_visits[..., None] > 0
        lowest, highest = (f(means, (0, 1), where=tried, initial=i) for f, i in _EXTREMES)
        gains = (1 - unseen[..., None]) * (means - lowest)
        actions = argmax_with_tolerance(jnp.where(unseen < 1, gains[..., 0], -jnp.inf))
        values = lowest + gains[jnp.arange(model.num_codes), actions]
        return values, _LayerSummary(actions, values[:, 1], errors[..., 1], lowest[1], highest[1])

    layers = (model.probabilities, model.rewards, estimate.reward_variances, estimate.visits)
    zeros = jnp.zeros((model.num_codes, 2), jnp.float32)
    return jax.lax.scan(back_up, zeros, (*layers, estimate.layer_visits, unseen), reverse=True)[1]


def _compute_baselines(estimate: ModelEstimate, rewards: Array, summary: _LayerSummary) -> Array:
    """`[1 + A]` the value of uniform actions, and of each constant action."""
    model = estimate.model
    size = model.num_actions
    policies = jnp.column_stack([jnp.full(size, 1 / size), jnp.eye(size)]).astype(jnp.float32)

    def average(expected: Array, layer: tuple[Array, ...]) -> tuple[Array, None]:
        rewards, tried, lowest = layer
        values = jnp.where(tried[..., None], rewards[..., None] + expected, lowest)
        return (values * policies).sum(1), None

    inputs = (rewards, estimate.layer_visits.sum(0) + estimate.visits > 0, summary.lowest)
    zeros = jnp.zeros((model.num_codes, size + 1), jnp.float32)
    return compute_expectation(model.start, model.iterate_backward(average, inputs, zeros)[0].T)


def _compute_hindsight_value(estimate: ModelEstimate) -> Array:
    """The value if the best observed outcome of every action could be chosen."""
    model = estimate.model

    def back_up(values: Array, layer: tuple[Array, ...]) -> tuple[Array, None]:
        possible, rewards = layer
        targets = jnp.where(possible, rewards + values[model.successors], -jnp.inf)
        return jnp.full_like(values, -jnp.inf).at[sources].max(targets), None

    sources = model.pairs // model.num_actions
    layers = (model.probabilities > 0, model.rewards + jnp.sqrt(estimate.reward_variances))
    values = jax.lax.scan(back_up, jnp.zeros_like(model.start), layers, reverse=True)[0]
    return compute_expectation(model.start, jnp.where(model.start > 0, values, 0))


def assess_policy(
    key: Array,
    counts: TransitionCounts,
    estimate: ModelEstimate,
    config: SolveConfig,
    previous: Assessment,
) -> Assessment:
    """Plans on `estimate`, and bounds the result by a parametric bootstrap.

    Each bootstrap model perturbs every action value by its standard error, and gives unseen
    outcomes the best value of their layer. An untried action is better still, by the range of the
    rewards. The policy's regret in those models bounds its true regret.
    """
    model, visits, samples = estimate.model, estimate.visits, config.bootstrap_samples
    rewards = model.compute_pair_means(model.rewards)
    concentration = counts.estimate_concentration()
    unseen = concentration / (visits + concentration)
    # An action that was tried only in other layers is trusted by half.
    pooled_only = (visits == 0) & (estimate.layer_visits.sum(0) > 0)
    summary = _plan_pessimistically(estimate, jnp.where(pooled_only, 0.5, unseen))

    observed = counts.counts > 0
    spread = jnp.sqrt(estimate.reward_variances)
    highest = jnp.where(observed, model.rewards + spread, -jnp.inf).max(1)
    reward_range = (highest - jnp.where(observed, model.rewards - spread, jnp.inf).min(1)).max()
    has_reward = reward_range > 1e-5 * jnp.abs(highest).min()
    reward_range = jnp.where(has_reward, reward_range, 1 + jnp.abs(highest).max())

    noise = jax.random.normal(make_philox_key(key), (_NOISE_ROWS, samples // 2), jnp.float32)
    noise = jnp.hstack([noise, -noise])
    codes, actions = jnp.indices(visits.shape[1:], sparse=True)

    def maximize(expected: Array, layer: tuple) -> tuple[Array, Array]:
        index, rewards, unseen, summary = layer
        # Layers that share an estimate share its error.
        rows = hash_integers(codes, actions, jnp.where(estimate.is_layered[:, None], index, 0))
        perturbed = rewards[..., None] + summary.errors[..., None] * noise[rows % _NOISE_ROWS]
        values = jnp.tile(perturbed, 2) + expected
        optimistic = summary.highest + reward_range * (unseen == 1)
        values += unseen[..., None] * (optimistic[..., None] - values)
        optimal, followed = jnp.split(values, 2, axis=-1)
        followed = followed[codes[:, 0], summary.actions]
        plans = argmax_with_tolerance(optimal[..., :_SAMPLED_PLANS], axis=1)
        return jnp.hstack([optimal.max(1), followed]), plans

    inputs = (jnp.arange(model.horizon), rewards, unseen, summary)
    zeros = jnp.zeros((model.num_codes, 2 * samples), jnp.float32)
    first_values, plans = model.iterate_backward(maximize, inputs, zeros)
    optimal, followed = jnp.split(compute_expectation(model.start, first_values.T), 2)

    first, episodes = summary.values[0], jnp.maximum(counts.starts.sum(), 1)
    value = compute_expectation(model.start, first)
    start_variance = compute_expectation(model.start, (first - value) ** 2) / episodes
    # Good and Turing's estimate of the probability of a first code that was never seen.
    unseen_start = (counts.starts == 1).sum() / episodes * (summary.highest - summary.lowest)[0]
    width = config.standard_errors * jnp.sqrt(followed.var() + start_variance) + unseen_start
    regrets = optimal - followed
    regret = regrets.mean() + config.standard_errors * regrets.std() + unseen_start
    # The policy was selected on the same data, which inflates its estimate by twice its regret.
    selection_bias = 2 * (regrets.mean() - regrets.min())
    upper = followed.mean() + width
    bounds = ValueBounds(value - selection_bias - width, upper, upper + regret, regret)

    baselines = _compute_baselines(estimate, rewards, summary)
    gain = jnp.maximum(value - baselines.max(), _MIN_GAIN * jnp.abs(value - baselines[0]))
    return Assessment(
        plans=jnp.concatenate([summary.actions[None], plans.transpose(2, 0, 1)]),
        values=summary.values,
        bounds=bounds,
        gain=jnp.where(has_reward, gain, reward_range),
        hindsight_gain=_compute_hindsight_value(estimate) - followed.mean(),
        has_reward=has_reward,
        test_episodes=previous.test_episodes * (bounds.lower <= previous.bounds.upper),
    )
