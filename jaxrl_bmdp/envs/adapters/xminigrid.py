"""The adapter from XLand-MiniGrid."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from xminigrid import environment, wrappers
from xminigrid.types import TimeStep

from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.envs.adapters.functional import FunctionalAdapter, convert_to_arrays
from jaxrl_bmdp.io.tags import stored


@stored("envs.from_xminigrid")
class FromXMiniGrid(FunctionalAdapter):
    """An xminigrid environment as an `Environment`; see `from_xminigrid`."""

    params: PyTree
    env: environment.Environment = struct.field(pytree_node=False)
    horizon: int = struct.field(pytree_node=False)
    num_actions: int = struct.field(pytree_node=False)
    reset_seed: int | None = struct.field(pytree_node=False)
    fully_observed: bool = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls, env: Any, params: PyTree, horizon: int, reset_seed: int | None, fully_observed: bool
    ) -> FromXMiniGrid:
        if not isinstance(env, environment.Environment):
            raise TypeError(
                f"env must be an xminigrid Environment, but is a {type(env).__name__}; "
                "use from_xminigrid(*xminigrid.make(name), horizon=...)"
            )
        wrapper = env
        while isinstance(wrapper, wrappers.Wrapper):
            if isinstance(wrapper, wrappers.GymAutoResetWrapper):
                raise TypeError("GymAutoResetWrapper discards the final observation; remove it")
            wrapper = wrapper._env
        num_actions = int(env.num_actions(params))
        return cls(convert_to_arrays(params), env, horizon, num_actions, reset_seed, fully_observed)

    def reset_inner(self, key: Array) -> tuple[PyTree, TimeStep]:
        if self.reset_seed is None:
            timestep = self.env.reset(self.params, key)
        else:
            timestep = self.env.reset(self.params, jax.random.key(self.reset_seed))
            timestep = timestep.replace(state=timestep.state.replace(key=key))
        return self._observe(timestep), timestep

    def step_inner(
        self, key: Array, inner: TimeStep, action: Array
    ) -> tuple[PyTree, TimeStep, Array, Array, Array]:
        timestep = self.env.step(self.params, inner, action)
        terminated = timestep.last() & (timestep.discount == 0)
        truncated = timestep.last() & ~terminated
        return self._observe(timestep), timestep, timestep.reward, terminated, truncated

    def _observe(self, timestep: TimeStep) -> PyTree:
        if not self.fully_observed:
            return timestep.observation
        grid, agent = timestep.state.grid, timestep.state.agent
        row = jax.nn.one_hot(agent.position[0], grid.shape[0], dtype=grid.dtype)
        column = jax.nn.one_hot(agent.position[1], grid.shape[1], dtype=grid.dtype)
        direction = jax.nn.one_hot(agent.direction, 4, dtype=grid.dtype)
        return grid, row, column, direction, jnp.asarray(agent.pocket, grid.dtype)
