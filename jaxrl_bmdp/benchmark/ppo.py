"""PPO from the rejax library, as a peer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.extras import import_extra
from jaxrl_bmdp._utils.imputation import impute_rows
from jaxrl_bmdp._utils.trees import PyTree, make_stacked_zeros
from jaxrl_bmdp.core import rollout
from jaxrl_bmdp.core.protocols import Environment, Policy
from jaxrl_bmdp.core.validation import check_env, get_observation_spec

_BATCH_SIZE = 64
_SYMBOLS = 512


def _flatten_observation(obs: Array) -> Array:
    """One integer is a symbol, which gets an indicator. Anything else is a vector."""
    if obs.size == 1 and obs.dtype.kind in "iu":
        return jax.nn.one_hot(obs.ravel()[0] % _SYMBOLS, _SYMBOLS)
    return jnp.float32(obs).ravel()


class _BatchedEnvironment:
    """gymnax's spaces, and batched episodes with vector observations and no automatic reset."""

    default_params = None

    def __init__(self, env: Environment) -> None:
        self.env = env

    def __deepcopy__(self, memo: Any) -> _BatchedEnvironment:
        return self

    def action_space(self, params: None) -> Any:
        return import_extra("gymnax.environments.spaces", "ppo").Discrete(self.env.num_actions)

    def observation_space(self, params: None) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(_flatten_observation, get_observation_spec(self.env))

    def reset_batch(self, key: Array) -> tuple[Array, PyTree]:
        episodes = rollout.start_episodes(key, self.env, _BATCH_SIZE)
        first_obs = jax.vmap(_flatten_observation)(episodes.obs)
        return first_obs, (first_obs, episodes)

    def step_batch(self, keys: Array, state: PyTree, actions: Array, params: None) -> PyTree:
        """An episode that is done shows its first observation, for the running statistics."""
        first_obs, episodes = state
        episodes = rollout.step_episodes(self.env, episodes, actions)
        done = ~episodes.is_running | (episodes.layer == self.env.horizon)
        obs = jnp.where(done[:, None], first_obs, jax.vmap(_flatten_observation)(episodes.obs))
        return obs, (first_obs, episodes), episodes.reward, done, {}


def _create_agent(env: Environment) -> Any:
    """rejax's defaults, with normalized observations. An iteration is one batch of episodes."""
    batched, base = _BatchedEnvironment(env), import_extra("rejax", "ppo").PPO

    class EpisodicPPO(base):  # type: ignore[misc, valid-type]
        vmap_step = staticmethod(batched.step_batch)

        def vmap_reset(self, keys: Array, params: None) -> PyTree:
            """A placeholder for the initial state, because `train_iteration` starts episodes."""
            return make_stacked_zeros(jax.eval_shape(batched.reset_batch, keys[0]))

        def train_iteration(self, state: PyTree) -> PyTree:
            key, reset_key = jax.random.split(state.rng)
            obs, env_state = batched.reset_batch(reset_key)
            obs = self.normalize_obs(state.obs_rms_state, obs)
            return super().train_iteration(
                state.replace(rng=key, env_state=env_state, last_obs=obs)
            )

        def shuffle_and_split(self, data: PyTree, key: Array) -> PyTree:
            """Minibatches of the `[H, B]` steps, without those after the end of an episode."""
            is_played = jnp.pad(
                ~data.trajectories.done[:-1], ((1, 0), (0, 0)), constant_values=True
            )
            rows = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), data)
            rows = impute_rows(rows, is_played.ravel())
            return super().shuffle_and_split(jax.tree.map(lambda leaf: leaf[None], rows), key)

    return EpisodicPPO.create(
        env=batched, num_envs=_BATCH_SIZE, num_steps=env.horizon, normalize_observations=True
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
    env, iterations = check_env(env), budget // _BATCH_SIZE
    return _GreedyPolicy(*_train(key, env, iterations), env), iterations * _BATCH_SIZE
