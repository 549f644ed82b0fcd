"""The radius of the confidence set: calibrated on the fitted model, or the paper's β / √t."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp.pomdp.embed_to_control.confidence import Losses
from jaxrl_bmdp.pomdp.embed_to_control.config import EtcConfig
from jaxrl_bmdp.pomdp.embed_to_control.windows import Windows

_FAILURE_PROBABILITY = 0.1


def calibrate_radius(
    fitted: Losses, iteration_count: Array, reward_unit: Array, windows: Windows, config: EtcConfig
) -> Losses:
    """The losses of the `fitted` model plus a margin."""

    def add_margin(loss: Array, unit: Array) -> Array:
        absolute_margin = config.margin * unit / jnp.sqrt(iteration_count)
        return loss + jnp.maximum(config.relative_margin * loss.max(), absolute_margin)

    # The L1 norm of a future window sums over A^k sequences of actions.
    density_unit = jnp.asarray(float(windows.num_actions**windows.future))
    return jax.tree.map(add_margin, fitted, Losses(density_unit, density_unit, reward_unit))


def make_constant_radius(
    like: Losses, iteration_count: Array, reward_unit: Array, beta: ArrayLike
) -> Losses:
    """β / √t for every term."""
    radius = jax.tree.map(lambda loss: jnp.full_like(loss, beta / jnp.sqrt(iteration_count)), like)
    return radius.replace(reward=radius.reward * reward_unit)


def scale_slack(radius: Losses, fitted: Losses, optimism: float) -> Losses:
    """Multiplies the distance from the `fitted` losses to `radius`. At 0 the radius is 0."""
    return jax.tree.map(
        lambda limit, loss: jnp.where(optimism > 0, loss + optimism * (limit - loss), 0),
        radius,
        fitted,
    )


def compute_theorem_constant(
    windows: Windows, inverse_norm: ArrayLike, iteration_count: int, is_tabular: bool
) -> Array:
    """β for a whole run: that of appendix D if `is_tabular`, and otherwise of Theorem 5.3.

    The theorem's oracle constant is taken as the number of weights that the oracle fits.
    """
    actions, symbols, future = windows.num_actions, windows.num_symbols, windows.future
    span, event_count = future + windows.past, windows.horizon * actions * iteration_count
    if is_tabular:
        log_term = math.log(symbols * event_count / _FAILURE_PROBABILITY)
        scale = span * math.sqrt(actions ** (5 * future + 1) * symbols**span * log_term)
    else:
        log_term = math.log(event_count)
        scale = actions ** (2 * future) * math.sqrt(symbols ** (span + 2) * span * log_term)
    return (1 + jnp.asarray(inverse_norm)) * scale
