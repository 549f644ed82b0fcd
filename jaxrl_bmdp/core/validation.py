"""Argument validation. Each error names the argument and the fix."""

import dataclasses
import numbers
import operator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp.core.protocols import (
    END_PREDICATES,
    Cover,
    Environment,
    Policy,
    PyTree,
    get_discount,
)


def check_size(name: str, value: Any, minimum: int = 1) -> int:
    """Returns `value` as an int, if it is an integer of at least `minimum`."""
    if is_traced(value):
        raise TypeError(f"{name} is traced, but it sets shapes; make it a static Python int")
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_integer or np.ndim(value) or np.asarray(value).dtype.kind == "f":
        raise TypeError(f"{name} must be an int, but is {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}")
    return operator.index(value)


def check_index(name: str, value: Any, size: int) -> None:
    """Refuses a known `value` outside `range(size)`, which JAX would clamp without an error."""
    if not is_traced(value) and not np.all((np.asarray(value) >= 0) & (np.asarray(value) < size)):
        raise ValueError(f"{name} must be from 0 to {size - 1}, but is {value}")


def check_key(key: Any) -> Array:
    """Returns `key` as one typed PRNG key. Raw `jax.random.PRNGKey` arrays are accepted."""
    if getattr(key, "dtype", None) == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key)
    if not (isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise TypeError(f"key must be a PRNG key, not {type(key).__name__}; use jax.random.key(0)")
    if key.shape:
        raise ValueError(f"key must be one key, but has shape {key.shape}; use jax.vmap over keys")
    return key


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Constant:
    """Wraps an object that is not a pytree of arrays, so that `jit` takes it as a constant.

    Wrappers of one object are equal. The library's `jit` detects changes to the object.
    """

    wrapped: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self.wrapped is other.wrapped

    def __hash__(self) -> int:
        return id(self.wrapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)


def make_jit_argument(value: Any) -> Any:
    """Returns `value` in a form that `jit` accepts with its Python ints kept static."""
    leaves = jax.tree.leaves(value)
    if all(isinstance(leaf, Array | np.ndarray | np.floating | float) for leaf in leaves):
        return value
    return _Constant(value)


def _require_members(name: str, value: Any, *members: str) -> None:
    for member in members:
        if not hasattr(value, member):
            raise TypeError(
                f"{name} ({type(value).__name__}) lacks `{member}`; "
                f"it needs {', '.join(f'`{each}`' for each in members)}"
            )


def _describe_types(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)


def _unpack_outputs(name: str, value: Any, *parts: str) -> tuple[Any, ...]:
    if not isinstance(value, tuple) or len(value) != len(parts):
        raise TypeError(f"{name} must return the tuple ({', '.join(parts)})")
    return value


def _reset_and_step(env: Environment, key: Array) -> tuple[Any, ...]:
    obs, state = _unpack_outputs("env.reset", env.reset(key), "obs", "state")
    after = env.step(key, state, jnp.zeros((), jnp.int32))
    flags = {name: getattr(env, name)(state) for name in END_PREDICATES if getattr(env, name, None)}
    return obs, state, *_unpack_outputs("env.step", after, "obs", "state", "reward"), flags


_infer_step_types = cast(Any, jit(_reset_and_step)).eval_shape


def _get_key_spec() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(jax.random.key, 0)


def _check_discount(discount: Any) -> None:
    if not isinstance(discount, numbers.Real | Array | np.ndarray) or np.ndim(cast(Any, discount)):
        raise TypeError(f"env.discount must be a number from 0 to 1, but is {discount!r}")
    if not is_traced(discount) and not 0 <= np.asarray(discount) <= 1:
        raise ValueError(f"env.discount must be from 0 to 1, but is {discount}")


def check_env(env: Any) -> Environment:
    """Returns `env` ready for `jit`, if it follows the protocol. Runs no episode."""
    _require_members("env", env, "horizon", "num_actions", "reset", "step")
    if env.horizon is None:
        raise ValueError(
            "env has no horizon, and episodes need one; pass horizon= to pomdp.read or "
            "pomdp.make_model, or use model.replace(horizon=...)"
        )
    check_size("env.horizon", env.horizon)
    _check_discount(get_discount(env))
    check_size("env.num_actions", env.num_actions)
    env = make_jit_argument(env)
    obs, state, next_obs, next_state, reward, flags = _infer_step_types(env, _get_key_spec())
    if not isinstance(obs, jax.ShapeDtypeStruct):
        raise TypeError(f"env.reset must give one array as obs, but gave {_describe_types(obs)}")
    for name, before, after in (("obs", obs, next_obs), ("state", state, next_state)):
        if _describe_types(before) != _describe_types(after):
            raise ValueError(
                f"env changes the shape or dtype of {name}, from {_describe_types(before)} in "
                f"reset to {_describe_types(after)} in step; make both return the same"
            )
    if getattr(reward, "shape", None) != ():
        raise ValueError(f"env.step must give a scalar reward, but gave {_describe_types(reward)}")
    for name, flag in flags.items():
        if getattr(flag, "shape", None) != ():
            raise ValueError(f"env.{name} must give a scalar, but gave {_describe_types(flag)}")
    return env


def get_observation_spec(env: Environment) -> jax.ShapeDtypeStruct:
    """The shape and dtype of one observation of a checked `env`. Runs no episode."""
    obs = _infer_step_types(env, _get_key_spec())[0]
    return jax.ShapeDtypeStruct(obs.shape, obs.dtype)


def _check_num_actions(name: str, value: Any, env: Environment) -> None:
    num_actions = getattr(value, "num_actions", None)
    if isinstance(num_actions, numbers.Integral) and int(num_actions) > env.num_actions:
        raise ValueError(
            f"{name} has {num_actions} actions, but env.num_actions is {env.num_actions}; "
            "use the environment that it was made for"
        )


def check_policy(policy: Any, env: Environment) -> Policy:
    """Returns `policy` ready for `jit`, if it follows the protocol and suits `env`."""
    _require_members("policy", policy, "init", "act")
    horizon = getattr(policy, "horizon", None)
    if isinstance(horizon, numbers.Integral) and int(horizon) < env.horizon:
        raise ValueError(
            f"policy was made for horizon {horizon}, but env.horizon is {env.horizon}; "
            "use the environment that it was made for"
        )
    _check_num_actions("policy", policy, env)
    return make_jit_argument(policy)


def check_cover(cover: Any, env: Environment) -> Cover:
    """Returns `cover` ready for `jit`, if it follows the protocol and suits `env`."""
    _require_members("cover", cover, "policy", "horizon", "num_states")
    if cover.horizon != env.horizon:
        raise ValueError(
            f"cover has horizon {cover.horizon}, but env.horizon is {env.horizon}; "
            "learn the cover on this environment"
        )
    _check_num_actions("cover", cover, env)
    return make_jit_argument(cover)
