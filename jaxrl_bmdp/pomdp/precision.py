"""Keeps rewards beyond the range of single precision, such as a penalty of -1e100, usable."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp.pomdp.model import Model, get_effective_horizon


def _get_reward_limit(model: Model, dtype: Any) -> float:
    """The largest reward for which no return, or difference of two, overflows `dtype`."""
    return float(jnp.finfo(dtype).max) / (4 * get_effective_horizon(model))


def clip_rewards(model: Model) -> Model:
    """Keeps values finite, since an infinite one gives NaN even at probability zero."""
    limit = _get_reward_limit(model, jnp.result_type(float))
    return model.replace(rewards=jnp.clip(model.rewards, -limit, limit))


def needs_double_precision(model: Model) -> bool:
    """Whether `model` has concrete rewards that `clip_rewards` would change in single precision."""
    if is_traced(model.rewards):
        return False
    return float(np.abs(np.asarray(model.rewards)).max()) > _get_reward_limit(model, np.float32)


def call_in_sufficient_precision[T](function: Callable[..., T], model: Model, *arguments: Any) -> T:
    """Calls `function(model, *arguments)`, in double precision if the rewards need it."""
    if is_traced((model, arguments)) or not needs_double_precision(model):
        return function(model, *arguments)
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return jax.device_get(function(model, *arguments))
