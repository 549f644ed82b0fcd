"""The scale of a POMDP learner's tolerances, and the comparison of its model with fresh returns."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.control_flow import get_namespace, run_while, to_host
from jaxrl_bmdp.core.measurement import (
    Comparison,
    Prediction,
    ReturnStatistics,
    compare_prediction,
)
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.pomdp.model import Model


class RewardScale(struct.PyTreeNode):
    """The size of the rewards, without the penalties that a policy avoids.

    Attributes:
        maximum: The largest reward.
        span: Its distance to the policy's lowest reward, and at least to the second largest one.
        floor: The bound at which rewards are clipped for fitting: √n spans below the policy's
            lowest, after n episodes. A model gives every outcome a probability of about 1 / n,
            at which an unclipped penalty would outweigh all other rewards.
        minima: `[A]` each action's lowest reward, and at most `maximum - span`.
    """

    maximum: Array
    span: Array
    floor: Array
    minima: Array

    @classmethod
    def create(
        cls, episodes: Trajectories, count: ArrayLike, is_on_policy: Array, num_actions: int
    ) -> RewardScale:
        """The scale of the first `count` `episodes`, whose policy took the steps `is_on_policy`.

        At a layer where it took none, no reward is known to be avoided.
        """
        count = jnp.maximum(count, 1)
        rewards, is_filled = episodes.rewards, jnp.arange(len(episodes.rewards))[:, None] < count
        maximum = rewards.max(where=is_filled, initial=-jnp.inf)
        second = rewards.max(where=is_filled & (rewards < maximum), initial=-jnp.inf)
        is_on_policy |= ~(is_filled & is_on_policy).any(0)
        lowest = rewards.min(where=is_filled & is_on_policy, initial=jnp.inf)
        span = jnp.nan_to_num(maximum - jnp.minimum(lowest, second), posinf=1)
        # The bound keeps the rounding error of a model's rewards below every tolerance.
        span = jnp.maximum(span, 1e-5 * jnp.abs(maximum))
        floor = maximum - span * (1 + jnp.sqrt(jnp.float32(count)))
        is_taken = is_filled & (episodes.actions == jnp.arange(num_actions)[:, None, None])
        minima = jnp.where(is_taken, rewards, jnp.inf).min((1, 2))
        return cls(maximum, span, floor, jnp.minimum(minima, maximum - span))


def compute_observed_value(
    model: Model, rewards: Array, discount: ArrayLike, reduction: Literal["mean", "max"]
) -> Array:
    """The uniform or the optimal value of `[H, A, S]` `rewards`, if the state is observed."""
    arrays = to_host((model.start, model.transitions, rewards, discount))
    xp = get_namespace(arrays)
    start, transitions, rewards, discount = (xp.asarray(each, np.float32) for each in arrays)

    def back_up(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        layer, values = carry
        action_values = rewards[layer] + discount * (transitions[layer] * values).sum(-1)
        return layer - 1, getattr(action_values, reduction)(0)

    initial = np.int32(model.horizon - 1), xp.zeros_like(start)
    return (start * run_while(lambda carry: carry[0] >= 0, back_up, initial)[1]).sum()


def predict_returns(
    model: Model, discount: ArrayLike, value: Array, error: Array, scale: RewardScale
) -> Prediction:
    """The claim of `model` that a policy has `value`, up to `error`.

    The gain is over uniform actions, for which an avoided penalty costs one span at most.
    """
    rewards, value, error, scale = values = to_host((model.rewards, value, error, scale))
    xp = get_namespace(values)
    clipped = xp.maximum(rewards, scale.maximum - 2 * scale.span)
    gain = value - compute_observed_value(model, clipped, discount, "mean")
    optimum = compute_observed_value(model, rewards, discount, "max") + error
    return Prediction(value, error, optimum, get_namespace(gain).maximum(gain, 0))


def compare_returns(
    returns: ReturnStatistics,
    uniform_returns: ReturnStatistics,
    prediction: Prediction,
    tolerance: float,
) -> tuple[Comparison, Array]:
    """Like `compare_prediction`, and tells whether uniform actions were measured to earn more.

    If they were, the prediction is contradicted, and the bounds are those of uniform actions.
    """
    upper = returns.bound_mean(prediction.gain)[1]
    is_worse = upper < uniform_returns.bound_mean(prediction.gain)[0]
    xp = get_namespace(is_worse)
    moments = xp.where(is_worse, uniform_returns.moments, returns.moments)
    prediction = prediction.replace(value=xp.where(is_worse, np.inf, prediction.value))
    return compare_prediction(ReturnStatistics(moments), prediction, tolerance), is_worse
