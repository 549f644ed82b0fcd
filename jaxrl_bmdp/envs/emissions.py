"""Emissions turn latent states into observations."""

import statistics
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.io.tags import stored

_FLIP_THRESHOLD = statistics.NormalDist().inv_cdf(0.1)
_MAX_NORMAL = 6.0  # A float32 sample of `jax.random.normal` is below 5.5 in magnitude.
_MAX_UNFACTORED_BITS = 6  # Up to 64 entries, one matrix product is faster than two.


class Emission(Protocol):
    """A pytree that samples observations. Its memory holds the exogenous state."""

    def init(self, key: Array) -> PyTree:
        """Returns the memory at the start of an episode."""

    def emit(self, key: Array, memory: PyTree, state: Array, layer: Array) -> tuple[Array, PyTree]:
        """Returns an observation of `state` at `layer`, and the next memory."""


@stored("envs.tabular")
class Tabular(struct.PyTreeNode):
    """The observation is the state's index."""

    def init(self, key: Array) -> tuple[()]:
        return ()

    def emit(self, key: Array, memory: PyTree, state: Array, layer: Array) -> tuple[Array, PyTree]:
        return state, memory


@stored("envs.memoryless")
class Memoryless(struct.PyTreeNode):
    """The observation is `draw(key, state, layer)`."""

    draw: Callable[[Array, Array, Array], Array] = struct.field(pytree_node=False)

    def init(self, key: Array) -> tuple[()]:
        return ()

    def emit(self, key: Array, memory: PyTree, state: Array, layer: Array) -> tuple[Array, PyTree]:
        return self.draw(key, state, layer), memory


def _make_hadamard_matrix(size: int) -> np.ndarray:
    """The ±1 Hadamard matrix of a `size` that is a power of two."""
    index = np.arange(size)
    return 1 - 2 * (np.bitwise_count(index & index[:, None]) % 2).astype(np.float32)


def _compute_factor_sizes(entry_count: int) -> tuple[int, int]:
    """The sizes of two Hadamard matrices whose Kronecker product has `entry_count` rows or more."""
    bits = (entry_count - 1).bit_length()
    outer = 0 if bits <= _MAX_UNFACTORED_BITS else bits // 2
    return 2**outer, 2 ** (bits - outer)


def _apply_hadamard(vector: Array) -> Array:
    """Transforms the zero-padded `vector`, which must fill whole rows of the grid."""
    outer, inner = _compute_factor_sizes(vector.size)
    grid = vector.reshape(-(-vector.size // inner), -1)
    grid = jnp.dot(grid, _make_hadamard_matrix(inner)[: grid.shape[1]], precision="highest")
    return jnp.dot(_make_hadamard_matrix(outer)[:, : len(grid)], grid, precision="highest").ravel()


@stored("envs.hadamard")
class Hadamard(struct.PyTreeNode):
    """One-hot state and layer, distractor bits and Gaussian noise, rotated by a ±1 matrix.

    As in the MusIK authors' code, the entry of the final layer gets no noise.

    Attributes:
        num_states: The number of state entries.
        horizon: One less than the number of layer entries.
        noise: The standard deviation of the noise.
        distractors: The number of uniform bits, each flipping with probability 0.1 a step.
        nonlinear: Whether the state's entry gets a random sign, so that states have equal means.
    """

    num_states: int = struct.field(pytree_node=False)
    horizon: int = struct.field(pytree_node=False)
    noise: float | Array = 0.1
    distractors: int = struct.field(pytree_node=False, default=0)
    nonlinear: bool = struct.field(pytree_node=False, default=False)

    @property
    def num_entries(self) -> int:
        return self.num_states + self.horizon + 1 + self.distractors

    def entries(self, obs: Array) -> Array:
        """Inverts the rotation of one observation: the states' entries, then layers, then bits."""
        return _apply_hadamard(obs)[: self.num_entries] / obs.size

    def compute_magnitude_bound(self) -> float:
        """An upper bound on the absolute value of any element of an observation."""
        return 2 + self.distractors + _MAX_NORMAL * float(self.noise) * self.num_entries

    def init(self, key: Array) -> Array:
        return jax.random.bernoulli(make_philox_key(key), shape=(self.distractors,))

    def emit(self, key: Array, memory: Array, state: Array, layer: Array) -> tuple[Array, Array]:
        entry_count, final_index = self.num_entries, self.num_states + self.horizon
        outer, inner = _compute_factor_sizes(entry_count)
        # Padding is avoided, because it would stop the compiler from vectorising the noise.
        index = jnp.arange(entry_count + (outer > 1) * (-entry_count % inner))
        # One sample supplies the noise, the sign and the flips: each is expensive to compile.
        normals = jax.random.normal(
            make_philox_key(key), (index.size + self.distractors,), jnp.float32
        )
        sign = jnp.where(self.nonlinear & (normals[final_index] < 0), -1, 1)
        signal = sign * (index == state) + (index == self.num_states + layer)
        signal += memory @ np.eye(self.distractors, index.size, final_index + 1, np.float32)
        is_noiseless = (index == final_index) | (index >= entry_count)
        noisy = signal + jnp.where(is_noiseless, 0, self.noise * normals[: index.size])
        flips = normals[index.size :] < _FLIP_THRESHOLD
        return _apply_hadamard(noisy.astype(jnp.float32)), memory ^ flips
