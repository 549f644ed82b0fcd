"""The adapter to Gymnasium."""

import functools
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit, pin_snapshot
from jaxrl_bmdp._utils.user_code import take_snapshot
from jaxrl_bmdp.core.protocols import Environment, PyTree
from jaxrl_bmdp.envs.adapters.exports import get_end_flags, step_unless_ended
from jaxrl_bmdp.envs.adapters.spaces import make_observation_space


@jit
def _reset_env(env: Environment, seed: ArrayLike) -> tuple[Array, PyTree]:
    return env.reset(jax.random.wrap_key_data(jnp.asarray(seed), impl="threefry2x32"))


@jit
def _step_env(
    env: Environment, seed: ArrayLike, obs: Array, state: PyTree, action: ArrayLike, time: ArrayLike
) -> tuple[Any, ...]:
    key = jax.random.wrap_key_data(jnp.asarray(seed), impl="threefry2x32")
    obs, state, reward = step_unless_ended(env, key, obs, state, action)
    return obs, state, reward, *get_end_flags(env, state, time)


class ToGymnasium(gymnasium.Env):
    """An `Environment` as a `gymnasium.Env`. All randomness comes from `np_random`."""

    def __init__(self, env: Environment, render_mode: None = None) -> None:
        if render_mode is not None:
            raise ValueError(f"render_mode must be None, but is {render_mode!r}")
        # The class attribute is one dict for all environments, which other libraries modify.
        self.metadata = {"render_modes": []}
        self._env = env
        self._obs: Any = None
        self._state: PyTree = None
        self._time, self._is_running = 0, False
        self._snapshot = ""
        self.action_space = spaces.Discrete(env.num_actions)
        self.observation_space = make_observation_space(env, spaces.Discrete, spaces.Box)
        self.spec = gymnasium.envs.registration.EnvSpec(
            f"jaxrl_bmdp/{type(getattr(env, 'wrapped', env)).__name__}",
            entry_point=functools.partial(ToGymnasium, env),
            max_episode_steps=env.horizon,
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        # A change to what `env` reads takes effect here, so that no step has to look for one.
        self._snapshot = take_snapshot(self._env)
        with pin_snapshot(self._snapshot):
            self._obs, self._state = _reset_env(self._env, self._draw_seed())
        self._time, self._is_running = 0, True
        return self._export_observation(self._obs), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._is_running:
            raise gymnasium.error.ResetNeeded("no episode is in progress; call reset first")
        if not self.action_space.contains(np.asarray(action)):
            max_action = self._env.num_actions - 1
            raise ValueError(f"action must be an int from 0 to {max_action}, but is {action!r}")
        self._time += 1
        inputs = self._obs, self._state, np.int32(action), np.int32(self._time)
        with pin_snapshot(self._snapshot):
            outputs = _step_env(self._env, self._draw_seed(), *inputs)
        self._obs, self._state, reward, *end_flags = outputs
        terminated, truncated = map(bool, end_flags)
        self._is_running = not (terminated or truncated)
        return self._export_observation(self._obs), float(reward), terminated, truncated, {}

    def _draw_seed(self) -> np.ndarray:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)

    def _export_observation(self, obs: Array) -> Any:
        space = self.observation_space
        copy = np.array(obs, space.dtype)
        return copy[()] if isinstance(space, spaces.Discrete) else copy
