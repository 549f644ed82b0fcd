"""One step of an exported environment, for both gymnax and Gymnasium."""

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp.core.protocols import END_PREDICATES, Environment, PyTree


def get_end_flags(env: Environment, state: PyTree, time: ArrayLike) -> tuple[Array, Array]:
    """`terminated` and `truncated` after `time` actions.

    The horizon truncates an environment that has `is_terminal` or `is_truncated`. It terminates any
    other, because that is the only end of its task.
    """
    predicates = [getattr(env, name, None) for name in END_PREDICATES]
    terminated, truncated = (jnp.bool(each(state) if each else False) for each in predicates)
    is_at_horizon = jnp.asarray(time) >= env.horizon
    if not any(predicates):
        return is_at_horizon, truncated
    return terminated, truncated | (is_at_horizon & ~terminated)


def step_unless_ended(
    env: Environment, key: Array, obs: Array, state: PyTree, action: ArrayLike
) -> tuple[Array, PyTree, Array]:
    """`env.step`, except that an episode that ended at its reset keeps `obs`, with reward 0."""
    outputs = env.step(key, state, jnp.asarray(action, jnp.int32))
    has_ended = jnp.logical_or(*get_end_flags(env, state, 0))
    return optax.tree.where(has_ended, (obs, state, jnp.zeros_like(outputs[2])), outputs)
