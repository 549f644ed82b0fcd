"""Bounds on a policy's value from fresh episodes, and their comparison with a model's prediction.

The functions here compute with NumPy on concrete values, so a plain call compiles none of them.
"""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.control_flow import get_namespace, to_host
from jaxrl_bmdp._utils.trees import make_full
from jaxrl_bmdp.io.tags import stored

_STANDARD_ERRORS = 2.5
_UNSEEN_EPISODES = 3.7  # 2.5% of samples of size n lack an outcome of probability 3.7 / n.


@stored("solve.value_bounds")
class ValueBounds(struct.PyTreeNode):
    """Bounds on expected returns, which hold in at least 95% of runs.

    `lower` and `upper` come from fresh episodes of the policy, whatever the model is. They allow
    for a rare return that those episodes lack, if it is within their range or the policy's gain
    of their mean. `optimum` comes from the model, and is infinite if the data contradict that.

    Attributes:
        lower: A lower bound on the expected return of the policy.
        upper: An upper bound on it.
        optimum: An upper bound on the expected return of any policy.
        regret: An upper bound on the difference between the optimum and the policy's return.
        is_measured: Whether fresh episodes were played. If not, all four are a model's estimates.
    """

    lower: Array
    upper: Array
    optimum: Array
    regret: Array
    is_measured: bool = struct.field(pytree_node=False, default=False)


@stored("core.return_statistics")
class ReturnStatistics(struct.PyTreeNode):
    """The sufficient statistics of a sample of returns.

    Attributes:
        moments: `[5]` the count, the mean, the sum of the squared deviations from the mean, the
            minimum and the maximum.
    """

    moments: Array

    @classmethod
    def create(cls) -> ReturnStatistics:
        """The statistics of no returns."""
        return cls(make_full((5,), np.array([0, 0, 0, np.inf, -np.inf]), jnp.float32))

    def add_returns(self, returns: Array, mask: ArrayLike = True) -> ReturnStatistics:
        """Adds the `[B]` `returns` where `mask` is set, by Welford's update."""
        count, mean, scatter, minimum, maximum = self.moments
        mask = jnp.broadcast_to(mask, returns.shape)
        # Deviations from an observed return are exactly 0 if all returns are equal.
        mean = jnp.where(count > 0, mean, returns[mask.argmax()])
        deviations = jnp.where(mask, returns - mean, 0)
        count += mask.sum(dtype=jnp.float32)
        shift = deviations.sum() / jnp.maximum(count, 1)
        scatter += (deviations**2).sum() - count * shift**2
        minimum = jnp.minimum(minimum, jnp.where(mask, returns, minimum).min())
        maximum = jnp.maximum(maximum, jnp.where(mask, returns, maximum).max())
        return ReturnStatistics(jnp.stack([count, mean + shift, scatter, minimum, maximum]))

    @property
    def count(self) -> Array:
        return to_host(self.moments)[..., 0]

    @property
    def mean(self) -> Array:
        return to_host(self.moments)[..., 1]

    @property
    def standard_error(self) -> Array:
        count, _, scatter, *_ = moments = to_host(self.moments)
        xp = get_namespace(moments)
        return xp.sqrt(xp.maximum(scatter, 0) / xp.maximum(count * (count - 1), 1))

    def bound_mean(self, scale: ArrayLike, deviation: ArrayLike = 0.0) -> tuple[Array, Array]:
        """A 95% confidence interval for the expected return. It is infinite without returns.

        Args:
            scale: How far from the mean a return that is not in the sample may lie, if that
                exceeds the range of the sample.
            deviation: A floor on the standard deviation of a return, for rare large ones.
        """
        (count, mean, _, minimum, maximum), scale, deviation = values = to_host(
            (self.moments, scale, deviation)
        )
        xp = get_namespace(values)
        unseen = xp.maximum(maximum - minimum, scale) * _UNSEEN_EPISODES / xp.maximum(count, 1)
        error = xp.maximum(self.standard_error, deviation / xp.sqrt(xp.maximum(count, 1)))
        width = xp.where(count > 0, _STANDARD_ERRORS * error + unseen, xp.inf)
        return mean - width, mean + width


@stored("core.prediction")
class Prediction(struct.PyTreeNode):
    """What a model claims about its best policy, before the episodes that test it.

    Attributes:
        value: The expected return of the policy.
        error: How far `value` may be off by sampling error, if the model is well specified.
        optimum: An upper bound on the expected return of any policy.
        gain: The policy's advantage over simple baselines, which is the unit of all tolerances.
        deviation: The standard deviation of the policy's return, if the model gives one.
    """

    value: Array
    error: Array
    optimum: Array
    gain: Array
    deviation: Array | float = 0.0


class Comparison(struct.PyTreeNode):
    """The result of `compare_prediction`.

    Attributes:
        is_contradicted: Whether the returns differ significantly from the prediction.
        is_confirmed: Whether they agree with it, and are many enough to exclude a large shortfall.
    """

    bounds: ValueBounds
    is_contradicted: Array
    is_confirmed: Array


def compare_prediction(
    returns: ReturnStatistics, prediction: Prediction, tolerance: ArrayLike
) -> Comparison:
    """Bounds a policy's value by `returns`, which must not have helped to choose the policy.

    Args:
        tolerance: The accepted error of the prediction, as a fraction of its gain. A confirmed
            prediction exceeds the lower bound by at most twice this.
    """
    returns, prediction, tolerance = values = to_host((returns, prediction, tolerance))
    xp, margin = get_namespace(values), tolerance * prediction.gain
    lower, upper = returns.bound_mean(prediction.gain, prediction.deviation)
    distance = xp.maximum(lower - prediction.value, prediction.value - upper)
    is_contradicted = distance > prediction.error + margin
    optimum = xp.where(is_contradicted, xp.inf, xp.maximum(prediction.optimum, upper))
    bounds = ValueBounds(lower, upper, optimum, optimum - lower, is_measured=True)
    is_confirmed = ~is_contradicted & (prediction.value - lower <= 2 * margin)
    return Comparison(bounds, is_contradicted, is_confirmed)
