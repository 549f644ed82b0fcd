"""The policy of a model estimate, and what the model predicts about its value and regret.

No scale here depends on a penalty that the policy avoids. The range of the rewards runs from the
lowest that the policy can earn to the highest that was seen, and lower rewards are penalties.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import get_namespace, to_host
from jaxrl_bmdp._utils.trees import make_full
from jaxrl_bmdp.block.solve.config import SolveConfig
from jaxrl_bmdp.block.solve.counts import TransitionCounts
from jaxrl_bmdp.block.solve.estimation import (
    ModelEstimate,
)
from jaxrl_bmdp.core.measurement import Prediction, ValueBounds
from jaxrl_bmdp.core.tabular import argmax_with_tolerance
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.indexing import hash_integers

PLAN_COUNT = 8
"""The policy, and the optimal policies of the first bootstrap models."""

_NOISE_ROWS = 1024
_MIN_GAIN = 0.01  # Of the gain over uniform actions, for tasks where a constant action is optimal.


@stored("solve.assessment")
class PolicyEvaluation(struct.PyTreeNode):
    """What the model says about its best policy.

    Attributes:
        prediction: Its `gain` is that over uniform actions.
        regret: An upper bound on the policy's regret, if the codes are Markov.
        gain: The policy's advantage over uniform and constant actions.
        reward_span: The highest reward that was seen less the lowest, penalties included.
        may_hide_states: Whether a finer representation could give a better policy. Only random
            outcomes, or a reward that was never found, leave room for that.
    """

    prediction: Prediction
    regret: Array
    gain: Array
    reward_span: Array
    may_hide_states: Array

    @classmethod
    def create(cls) -> PolicyEvaluation:
        """The assessment of no data."""
        zero, one, infinity = (make_full((), each, jnp.float32) for each in (0, 1, np.inf))
        prediction = Prediction(zero, infinity, infinity, one, zero)
        return cls(prediction, infinity, one, zero, make_full((), True, bool))


class PolicyValues(struct.PyTreeNode):
    """A policy on a model estimate.

    Attributes:
        actions: `[H, K]`.
        columns: `[H, K, 5]` the value less the penalties for uncertainty, the value, the variance
            of the return, the value if the best observed outcome of every action could be chosen,
            and the negated lowest reward that the policy can earn.
        action_values: `[H, K, A]`.
        errors: `[H, K, A]` the standard error of each action value.
        extremes: `[H, 2]` the lowest and the highest action value without a penalty.
    """

    actions: Array
    columns: Array
    action_values: Array
    errors: Array
    extremes: Array

    @property
    def values(self) -> Array:
        return self.columns[..., 1]


class Bootstrap(struct.PyTreeNode):
    """The result of `run_bootstrap`.

    Attributes:
        plans: `[P, H, K]` the policy's actions, then the optimal actions of bootstrap models.
        start_values: `[K, 2 S + 1 + A]` the first layer's optimal values in S bootstrap models, the
            policy's values in them, and the values of uniform and of constant actions.
        reward_range: See the module's docstring. It is 0 if all rewards are equal.
        reward_span: The same with the penalties.
    """

    policy: PolicyValues
    plans: Array
    start_values: Array
    reward_range: Array
    reward_span: Array


def _plan_pessimistically(
    estimate: ModelEstimate, unseen: Array, reward_range: Array
) -> PolicyValues:
    """Plans with every action value lowered by its standard error, and by unseen outcomes.

    One standard error cancels an outcome that was seen once, such as a misclassified observation.
    An unseen outcome is as bad as the worst action of its layer that has no penalty.
    """
    model, sum_by_pair = estimate.model, estimate.model.make_pair_sum()
    codes = jnp.arange(model.num_codes)

    def back_up(carry: tuple[Array, Array], layer: Array) -> tuple[tuple, PolicyValues]:
        later, weight = model.get_next_values(carry[0]), estimate.weights[layer]
        probabilities, rewards = model.probabilities[layer, :, None], model.rewards[layer, :, None]
        deviations = estimate.reward_deviations[layer, :, None]
        targets = weight * rewards + later[:, :2]
        means = sum_by_pair(probabilities * targets)
        squares = (targets - means.reshape(-1, 2)[model.pairs]) ** 2 + (weight * deviations) ** 2
        variances = sum_by_pair(probabilities * jnp.hstack([squares, later[:, 2:3]]))
        best, negated_worst = weight * (rewards + deviations), deviations - rewards
        optima = jnp.hstack([best + later[:, 3:4], jnp.maximum(negated_worst, later[:, 4:])])
        optima = jnp.where(probabilities > 0, optima, -jnp.inf)
        optima = jnp.full_like(means, -jnp.inf).reshape(-1, 2).at[model.pairs].max(optima)
        optima = optima.reshape(means.shape)

        errors = jnp.sqrt(
            variances[..., :2] / jnp.maximum(estimate.visits[layer, ..., None] - 1, 1)
        )
        means -= errors * np.float32([1, 0])
        is_present, is_known = estimate.layer_visits[layer, ..., None] > 0, unseen[layer] < 1
        is_present |= is_known[..., None] & ~is_present.any()
        highest = means.max((0, 1), where=is_present, initial=-jnp.inf)
        remaining_weight = carry[1] + weight
        is_ordinary = means >= highest - remaining_weight * reward_range
        lowest = means.min((0, 1), where=is_present & is_ordinary, initial=jnp.inf)
        is_penalized = np.array([True, False]) | (estimate.visits[layer, ..., None] == 0)
        values = means - is_penalized * unseen[layer, ..., None] * jnp.maximum(means - lowest, 0)
        actions = argmax_with_tolerance(jnp.where(is_known, values[..., 0], -jnp.inf))

        hindsight = jnp.broadcast_to(optima[..., :1].max(1, keepdims=True), (*is_known.shape, 1))
        variances = variances[..., 1:2] + variances[..., 2:]
        columns = jnp.concatenate([values, variances, hindsight, optima[..., 1:]], -1)
        unknown = jnp.concatenate([lowest, jnp.zeros(1), lowest[1:], jnp.full(1, -jnp.inf)])
        columns = jnp.where(is_known[codes, actions, None], columns[codes, actions], unknown)
        columns = columns.astype(jnp.float32)
        extremes = jnp.stack([lowest[1], highest[1]])
        summary = PolicyValues(actions, columns, means[..., 1], errors[..., 1], extremes)
        return (columns, remaining_weight), summary

    last = jnp.broadcast_to(np.float32([0, 0, 0, 0, -np.inf]), (model.num_codes, 5))
    layers = jnp.arange(model.horizon)
    return jax.lax.scan(back_up, (last, jnp.float32(0)), layers, reverse=True)[1]


@functools.cache
def _make_noise_table(sample_count: int) -> np.ndarray:
    noise = np.random.default_rng(0).standard_normal((_NOISE_ROWS, sample_count // 2), np.float32)
    return np.hstack([noise, -noise])


@jit(static_argnames="sample_count")
def run_bootstrap(
    salt: Array, estimate: ModelEstimate, concentration: Array, sample_count: int
) -> Bootstrap:
    """Plans on `estimate`, and evaluates the plan in `sample_count` perturbed models.

    Each of them perturbs every action value by its standard error, lets the rewards differ by layer
    as far as the data allow, and gives unseen outcomes the best value of their layer. An untried
    action is better still, by the range of the rewards.

    Args:
        concentration: See `PooledCounts.estimate_concentration`.
    """
    model, visits, num_actions = estimate.model, estimate.visits, estimate.model.num_actions
    unseen = concentration / (visits + concentration)
    lowest, highest = estimate.reward_limits

    def plan_policy(_: Array, carry: tuple[Array, PolicyValues]) -> tuple[Array, PolicyValues]:
        # An action that was tried only in other layers is trusted by half.
        is_borrowed = (visits == 0) & (estimate.pooled_visits > 0)
        policy = _plan_pessimistically(estimate, jnp.where(is_borrowed, 0.5, unseen), carry[0])
        spread = highest + policy.columns[0, :, 4].max(where=model.start > 0, initial=-highest)
        is_resolved = spread > 1e-5 * jnp.abs(highest)
        return jnp.where(is_resolved, spread, highest - lowest), policy

    # The first plan finds the range of the rewards that the second one needs.
    zero = jnp.float32(0)
    shapes = jax.eval_shape(_plan_pessimistically, estimate, unseen, zero)
    empty = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    reward_range, policy = jax.lax.fori_loop(0, 2, plan_policy, (zero, empty))

    noise, sum_by_pair = jnp.asarray(_make_noise_table(sample_count)), model.make_pair_sum()
    codes, actions = jnp.indices(visits.shape[1:], sparse=True)
    baselines = np.float32(
        np.column_stack([np.ones(num_actions) / num_actions, np.eye(num_actions)])
    )
    bonus = jnp.where(reward_range > 0, reward_range, 1 + jnp.abs(highest))

    def back_up(later: Array, layer: Array) -> tuple[Array, Array]:
        weight, rewards = estimate.weights[layer], model.rewards[layer, :, None]
        is_baseline = np.arange(later.shape[1]) >= 2 * sample_count
        layered = rewards + estimate.layer_effects[layer, :, None]
        rewards = jnp.where(is_baseline, jnp.maximum(rewards, highest - reward_range), layered)
        targets = weight * rewards + model.get_next_values(later)
        means = sum_by_pair(model.probabilities[layer, :, None] * targets)
        # Layers that share an estimate share its error.
        rows = hash_integers(salt, codes, actions, estimate.is_layered[:, None] * layer)
        errors = policy.errors[layer, ..., None] * noise[rows % _NOISE_ROWS]
        optimistic = policy.extremes[layer, 1] + weight * bonus * (visits[layer, ..., None] == 0)

        def perturb(means: Array) -> Array:
            return optimistic + (1 - unseen[layer, ..., None]) * (means + errors - optimistic)

        optimal, followed, simple = jnp.split(means, [sample_count, 2 * sample_count], -1)
        optimal, followed = perturb(optimal), perturb(followed)[codes[:, 0], policy.actions[layer]]
        is_known = estimate.pooled_visits[..., None] > 0
        simple = (jnp.where(is_known, simple, policy.extremes[layer, 0]) * baselines).sum(1)
        plans = argmax_with_tolerance(optimal[..., : PLAN_COUNT - 1], axis=1)
        return jnp.hstack([optimal.max(1), followed, simple]), plans

    last = jnp.zeros((model.num_codes, 2 * sample_count + 1 + num_actions), jnp.float32)
    start_values, plans = jax.lax.scan(back_up, last, jnp.arange(model.horizon), reverse=True)
    plans = jnp.concatenate([policy.actions[None], plans.transpose(2, 0, 1)])
    return Bootstrap(policy, plans, start_values, reward_range, highest - lowest)


def assess_policy(
    bootstrap: Bootstrap, counts: TransitionCounts, config: SolveConfig
) -> PolicyEvaluation:
    """Averages `bootstrap` over the first codes. The policy's regret there bounds its true one."""
    policy, ranges = bootstrap.policy, (bootstrap.reward_range, bootstrap.reward_span)
    inputs = to_host(
        (policy.columns, policy.extremes, bootstrap.start_values, counts.starts, *ranges)
    )
    columns, extremes, start_values, starts, reward_range, reward_span = inputs
    xp, sample_count = get_namespace((inputs, config)), config.bootstrap_samples
    episodes = xp.maximum(starts.sum(), 1)

    def average(values: Array) -> Array:
        return (xp.where(starts[:, None] > 0, values, 0) * (starts / episodes)[:, None]).sum(0)

    penalized, value, variance, hindsight, _ = average(columns[0])
    optimal, followed, baselines = xp.split(average(start_values), [sample_count, 2 * sample_count])
    start_variance = average((columns[0, :, 1:2] - value) ** 2)[0]
    # Good and Turing's estimate of the probability of a first code that was never seen.
    unseen_start = (starts == 1).sum(dtype=np.float32) / episodes * xp.ptp(extremes[0])
    width = config.standard_errors * xp.sqrt(followed.var() + start_variance / episodes)
    regrets = optimal - followed
    regret = regrets.mean() + config.standard_errors * regrets.std() + unseen_start
    # Selecting the policy on the same data inflates its estimate by up to twice its regret.
    bias = regrets.mean() - regrets.min()
    lower = xp.minimum(value - 2 * bias - width, penalized) - unseen_start
    upper = xp.maximum(followed.mean(), value) + width + unseen_start

    has_reward, uniform_gain = reward_range > 0, xp.abs(value - baselines[0])
    gain = xp.where(has_reward, xp.maximum(value - baselines.max(), _MIN_GAIN * uniform_gain), 1)
    prediction = Prediction(
        value=value - bias,
        error=xp.maximum(upper - value + bias, value - bias - lower),
        optimum=upper + regret,
        gain=xp.maximum(uniform_gain, gain),
        deviation=xp.sqrt(variance + start_variance),
    )
    may_hide_states = (hindsight - followed.mean() > config.tolerance * gain) | ~has_reward
    return PolicyEvaluation(prediction, regret, gain, reward_span, may_hide_states)


def estimate_bounds(assessment: PolicyEvaluation) -> ValueBounds:
    """The model's own bounds, which no fresh episode has tested."""
    prediction = assessment.prediction
    lower, upper = prediction.value - prediction.error, prediction.value + prediction.error
    upper = get_namespace(assessment).minimum(upper, prediction.optimum)
    return ValueBounds(lower, upper, prediction.optimum, assessment.regret)
