"""Small Block MDPs that each test one weakness of a learner."""

import jax
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp import envs
from jaxrl_bmdp._utils.trees import PyTree


class Transformed(struct.PyTreeNode):
    """Another emission, times the layer's own matrix, plus `shift`, plus noise."""

    inner: envs.Emission
    matrices: Array
    shift: float = 0.0
    noise_scale: float = 0.0

    def init(self, key: Array) -> PyTree:
        return self.inner.init(key)

    def emit(self, key: Array, memory: PyTree, state: Array, layer: Array) -> tuple[Array, PyTree]:
        obs, memory = self.inner.emit(key, memory, state, layer)
        noise = self.noise_scale * jax.random.normal(key, obs.shape, obs.dtype)
        return self.matrices[layer % len(self.matrices)] @ obs + self.shift + noise, memory


def rotate_layers(key: Array, env: envs.BlockMDP) -> envs.BlockMDP:
    """`env` with a random rotation of the observations of each layer."""
    size = jax.eval_shape(env.reset, key)[0].size
    rotations = jax.random.orthogonal(jax.random.fold_in(key, 1), size, (env.horizon + 1,))
    return env.replace(emission=Transformed(env.emission, rotations))


def make_rotated_lock(key: Array, horizon: int = 20) -> envs.BlockMDP:
    """The lock, with a random rotation for each layer."""
    return rotate_layers(key, envs.comb_lock(key, horizon=horizon))


def make_corridors(key: Array, length: int = 4, nonlinear: bool = False) -> envs.BlockMDP:
    """The first action picks one of two corridors, and only the last action matters there."""
    transitions = np.tile(np.eye(2)[:, None], (length + 2, 1, 2, 1))
    transitions[0] = np.eye(2)
    rewards = np.zeros((length + 2, 2, 2))
    corridor = int(jax.random.bernoulli(key))
    rewards[-1, corridor, 1 - corridor] = 1
    return envs.block_mdp(np.eye(2)[0], transitions, rewards, distractors=10, nonlinear=nonlinear)


def make_rare_reward(key: Array) -> envs.BlockMDP:
    """A safe action earns 0.005. Another leads, with probability 0.02, to a state that earns 1."""
    transitions = np.zeros((4, 4, 3, 4)) + np.eye(4)[:, None]
    rewards = np.zeros((4, 4, 3))
    enter, gamble, safe = np.asarray(jax.random.permutation(key, 3))
    transitions[0, 0, enter], transitions[1, 1, gamble] = [0, 1, 0, 0], [0.98, 0, 0, 0.02]
    rewards[1, 1, safe], rewards[-1, 3] = 0.005, 1
    return envs.block_mdp(np.eye(4)[0], transitions, rewards)
