"""Adapters to and from gymnax."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jax import Array

from jaxrl_bmdp.core.protocols import Environment, PyTree
from jaxrl_bmdp.envs.adapters.exports import get_end_flags, step_unless_ended
from jaxrl_bmdp.envs.adapters.functional import FunctionalAdapter, convert_to_arrays
from jaxrl_bmdp.envs.adapters.spaces import count_actions, make_observation_space
from jaxrl_bmdp.io.tags import stored


class _UnjittedEnvironment(environment.Environment):
    """gymnax's base `step` and `reset` without `jit`, whose cache ignores changed globals."""

    step = inspect.unwrap(environment.Environment.step)
    reset = inspect.unwrap(environment.Environment.reset)


def _copy_with_methods(env: environment.Environment, **methods: Any) -> Any:
    """A shallow copy of `env` that overrides `methods` and inherits `_UnjittedEnvironment`."""
    copy: Any = object.__new__(type(type(env).__name__, (type(env), _UnjittedEnvironment), methods))
    vars(copy).update(vars(env))
    return copy


@stored("envs.from_gymnax")
class FromGymnax(FunctionalAdapter):
    """A gymnax environment as an `Environment`; see `from_gymnax`."""

    params: PyTree
    env: environment.Environment = struct.field(pytree_node=False)
    horizon: int = struct.field(pytree_node=False)
    num_actions: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, env: Any, params: PyTree, horizon: int) -> FromGymnax:
        if not isinstance(env, environment.Environment):
            raise TypeError(
                f"env must be a gymnax Environment with no wrapper, but is a {type(env).__name__}; "
                "use from_gymnax(*gymnax.make(name), horizon=...)"
            )
        params = env.default_params if params is None else params
        num_actions = count_actions("env", env.action_space(params), spaces)
        return cls(convert_to_arrays(params), env, horizon, num_actions)

    def reset_inner(self, key: Array) -> tuple[PyTree, PyTree]:
        return _copy_with_methods(self.env).reset(key, self.params)

    def step_inner(
        self, key: Array, inner: PyTree, action: Array
    ) -> tuple[PyTree, PyTree, Array, Array, Array]:
        """Calls the environment's own `step`, on a copy whose automatic reset has no effect.

        The copy's `reset_env` returns what `step_env` just did. An override of `step` therefore
        applies to the final observation too, which `info["final_observation"]` would bypass.
        """
        transitions = []

        def record_transition(_: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
            transitions.append(self.env.step_env(*args, **kwargs))
            return transitions[-1]

        def get_last_transition(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            if not transitions:
                raise TypeError(
                    f"cannot disable the automatic reset of {type(self.env).__name__}.step, which "
                    "must call step_env before any reset_env; move its transition into step_env"
                )
            return convert_to_arrays(transitions[-1][:2])

        env = _copy_with_methods(
            self.env, step_env=record_transition, reset_env=get_last_transition
        )
        obs, inner, reward, terminated, truncated, _ = env.step(key, inner, action, self.params)
        if not transitions:
            get_last_transition()
        return obs, inner, reward, terminated, truncated


class _Box(spaces.Box):
    """gymnax samples NaN from an unbounded `Box`. This samples a standard normal, as Gymnasium."""

    def sample(self, key: Array) -> Array:
        if np.isfinite(self.high - np.float64(self.low)).all():
            return super().sample(key)
        return jnp.clip(jax.random.normal(key, self.shape), self.low, self.high).astype(self.dtype)


@struct.dataclass
class ExportedState(environment.EnvState):
    """The state of an exported environment."""

    obs: Array
    inner: PyTree


class ToGymnax(environment.Environment):
    """An `Environment` as a gymnax environment; see `to_gymnax`."""

    def __init__(self, env: Environment) -> None:
        super().__init__()
        self.env = env

    @property
    def default_params(self) -> environment.EnvParams:
        return environment.EnvParams(max_steps_in_episode=self.env.horizon)

    @property
    def num_actions(self) -> int:
        return self.env.num_actions

    def reset_env(self, key: Array, params: PyTree) -> tuple[Array, ExportedState]:
        obs, inner = self.env.reset(key)
        return obs, ExportedState(time=jnp.zeros((), jnp.int32), obs=obs, inner=inner)

    def step_env(
        self, key: Array, state: ExportedState, action: Any, params: PyTree
    ) -> tuple[Any, ...]:
        obs, inner, reward = step_unless_ended(self.env, key, state.obs, state.inner, action)
        state = ExportedState(time=state.time + 1, obs=obs, inner=inner)
        info = {"discount": self.discount(state, params)}
        return obs, state, reward, self.is_terminated(state, params), info

    def get_obs(
        self, state: ExportedState, params: PyTree = None, key: Array | None = None
    ) -> Array:
        return state.obs

    def is_terminated(self, state: ExportedState, params: PyTree) -> Array:
        return get_end_flags(self.env, state.inner, state.time)[0]

    def is_truncated(self, state: ExportedState, params: PyTree) -> Array:
        terminated, truncated = get_end_flags(self.env, state.inner, state.time)
        return truncated | (~terminated & super().is_truncated(state, params))

    def action_space(self, params: PyTree = None) -> spaces.Discrete:
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: PyTree = None) -> spaces.Space:
        return make_observation_space(self.env, spaces.Discrete, _Box)

    def state_space(self, params: PyTree = None) -> spaces.Dict:
        """The space of the state's public fields. `inner` is opaque."""
        time_space = spaces.Discrete(self.env.horizon + 1)
        return spaces.Dict({"time": time_space, "obs": self.observation_space(params)})
