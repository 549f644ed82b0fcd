"""PPO from the rejax library, as a peer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.extras import import_extra
from jaxrl_bmdp._utils.trees import PyTree
from jaxrl_bmdp.core.protocols import Environment, Policy
from jaxrl_bmdp.envs import to_gymnax

_LANES = 64
_SYMBOLS = 512


def _flatten_observation(obs: Array) -> Array:
    """One integer is a symbol, which gets an indicator. Anything else is a vector."""
    if obs.size == 1 and obs.dtype.kind in "iu":
        return jax.nn.one_hot(obs.ravel()[0] % _SYMBOLS, _SYMBOLS)
    return jnp.float32(obs).ravel()


class _FlatEnvironment:
    """What rejax calls: gymnax's interface, with vector observations and one `done` flag."""

    def __init__(self, env: Environment) -> None:
        self.exported, self.default_params = to_gymnax(env)
        self.action_space = self.exported.action_space

    def __deepcopy__(self, memo: Any) -> _FlatEnvironment:
        return self

    def observation_space(self, params: PyTree) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(self.reset, jax.random.key(0), params)[0]

    def reset(self, key: Array, params: PyTree) -> tuple[Array, PyTree]:
        obs, state = self.exported.reset(key, params)
        return _flatten_observation(obs), state

    def step(self, key: Array, state: PyTree, action: Array, params: PyTree) -> tuple[Any, ...]:
        obs, state, reward, *done_flags, info = self.exported.step(key, state, action, params)
        done = functools.reduce(jnp.logical_or, done_flags)
        return _flatten_observation(obs), state, reward, done, info


def _create_agent(env: Environment) -> Any:
    """rejax's defaults, with normalized observations. An iteration is one episode in each lane."""
    return import_extra("rejax", "ppo").PPO.create(
        env=_FlatEnvironment(env),
        num_envs=_LANES,
        num_steps=env.horizon,
        normalize_observations=True,
    )


class _GreedyPolicy(struct.PyTreeNode):
    """The likeliest action of a trained actor."""

    parameters: PyTree
    statistics: PyTree
    env: Environment

    def init(self, key: Array) -> tuple[()]:
        return ()

    def act(self, key: Array, memory: PyTree, obs: Array, layer: Array) -> tuple[Array, PyTree]:
        agent = _create_agent(self.env)
        inputs = agent.normalize_obs(self.statistics, _flatten_observation(obs))[None]
        return agent.actor.apply(self.parameters, inputs, method="_action_dist").mode()[0], memory


@jit
def _train(key: Array, env: Environment, iterations: int) -> tuple[PyTree, PyTree]:
    agent = _create_agent(env)
    state = agent.init_state(key)
    state = jax.lax.fori_loop(0, iterations, lambda _, state: agent.train_iteration(state), state)
    return state.actor_ts.params, state.obs_rms_state


def run_ppo(key: Array, env: Environment, budget: int) -> tuple[Policy, int]:
    """Trains on `budget` episodes, rounded down to whole iterations."""
    iterations = budget // _LANES
    return _GreedyPolicy(*_train(key, env, iterations), env), iterations * _LANES
