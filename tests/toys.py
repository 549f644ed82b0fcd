"""An environment, a learner and models with known exact values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

import jaxrl_bmdp as jb
from jaxrl_bmdp.core import rollout
from jaxrl_bmdp.core.results import PolicyResult, State


class Walk(struct.PyTreeNode):
    """Observes the sum of the actions so far. The reward is `pay` times the action, plus noise."""

    pay: float = 1.0
    noise: float = 0.0
    horizon: int = struct.field(pytree_node=False, default=4)
    num_actions: int = struct.field(pytree_node=False, default=3)
    discount: float = 1.0

    def reset(self, key):
        return jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)

    def step(self, key, state, action):
        reward = self.pay * action + self.noise * jax.random.normal(key, dtype=jnp.float32)
        return state + action, state + action, reward


class GreedyState(State):
    means: jax.Array


class Greedy(struct.PyTreeNode):
    """Learns, one layer a step, the action with the highest immediate reward."""

    samples: int = struct.field(pytree_node=False, default=32)
    optimizer: optax.GradientTransformation | None = struct.field(pytree_node=False, default=None)

    def num_steps(self, env):
        return env.horizon

    def init(self, key, env):
        return GreedyState.first(key, means=jnp.zeros((env.horizon, env.num_actions), jnp.float32))

    @jax.jit
    def step(self, state, env):
        key, episode_key = jax.random.split(state.key)
        episodes = rollout.start_episodes(episode_key, env, self.samples)
        episodes, _ = rollout.advance_episodes(
            env, jb.Uniform(env.num_actions), episodes, until=state.step
        )
        actions = jnp.arange(self.samples) % env.num_actions
        reward = rollout.step_episodes(env, episodes, actions).reward
        return GreedyState(
            key=key,
            step=state.step + 1,
            episodes=state.episodes + self.samples,
            status=state.status.flag_not_finite(state.step, reward),
            means=state.means.at[state.step, actions].add(reward * env.num_actions / self.samples),
        )

    def metrics(self, state):
        return {"best": state.means[state.step - 1].max()}

    def result(self, state, env):
        policy = jb.OpenLoop(state.means.argmax(axis=1))
        return GreedyResult(state.episodes, state.status, policy, state.means)


class GreedyResult(PolicyResult):
    means: jax.Array


def random_model(seed, horizon=3, states=2, actions=2, concentration=0.5):
    """An asymmetric latent model of NumPy arrays, with rewards of both signs."""
    rng = np.random.default_rng(seed)
    prior = np.full(states, concentration)
    arrays = (
        rng.dirichlet(prior),
        rng.dirichlet(prior, (horizon, states, actions)),
        rng.normal(size=(horizon, states, actions)),
    )
    return jb.LatentModel(*(array.astype(np.float32) for array in arrays))


def enumerate_policies(model):
    """Every deterministic Markov policy, as `[H, S]` actions."""
    shape = (model.horizon, model.num_states)
    for actions in itertools.product(range(model.num_actions), repeat=shape[0] * shape[1]):
        yield np.reshape(actions, shape)


def forward(model, actions):
    """The `[H, S]` probability of each state under `[H, S]` actions, and the expected return."""
    start, transitions, rewards = map(np.asarray, (model.start, model.transitions, model.rewards))
    states, occupancies, value = np.arange(len(start)), [start], 0.0
    for layer, chosen in enumerate(actions):
        value += occupancies[-1] @ rewards[layer, states, chosen]
        occupancies.append(occupancies[-1] @ transitions[layer, states, chosen])
    return np.array(occupancies[:-1]), value


def list_arrays(tree):
    """The leaves of `tree` as NumPy arrays, with PRNG keys as their bits."""
    return [jb.io.archive.to_numpy(jnp.asarray(leaf)) for leaf in jax.tree.leaves(tree)]


def assert_same(first, second, tolerance=0.0):
    """Both pytrees have one structure, and leaves of equal types and values."""
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for one, other in zip(list_arrays(first), list_arrays(second), strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, strict=True)
