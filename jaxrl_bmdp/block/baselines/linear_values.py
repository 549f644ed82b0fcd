"""Ridge regression on the features onehot(a) ⊗ φ(x), and the action values that it gives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.core.tabular import argmax_with_tolerance
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.decoder import IdentityDecoder

type FeatureMap = Callable[[Array], Array]


@stored("block.one_hot_features")
class OneHotFeatures(struct.PyTreeNode):
    """The one-hot features of an observation that is the state's index."""

    size: int = struct.field(pytree_node=False)

    def __call__(self, obs: Array) -> Array:
        return jax.nn.one_hot(IdentityDecoder()(obs), self.size, dtype=jnp.float32)


def solve_ridge(
    features: Array, actions: Array, targets: Array, penalty: float
) -> tuple[Array, Array]:
    """Ridge regression on onehot(a) ⊗ features, which separates into one problem for each action.

    Args:
        features: `[n, S]`.
        actions: `[n, A]` the one-hot actions, with zeros for rows that are not in use.
        targets: `[n, K]`.

    Returns:
        `[A, S, K]` the weights, and `[A, S, S]` the inverse of the penalised covariance.
    """
    size = features.shape[1]
    outer = features[:, :, None] * jnp.concatenate([features, targets], axis=1)[:, None]
    sums = jnp.tensordot(actions.T, outer, 1, precision="highest")
    inverse = jnp.linalg.inv(sums[..., :size] + penalty * jnp.eye(size, dtype=jnp.float32))
    return jnp.matmul(inverse, sums[..., size:], precision="highest"), inverse


@stored("block.linear_values")
class LinearValues(struct.PyTreeNode):
    """Action values w·φ + √(φᵀ U φ), for one layer or stacked. Stacked, it is their greedy policy.

    Attributes:
        features: From an observation to φ, `[S]`.
        weights: `[A, S]` w.
        uncertainty: `[A, S, S]` U, which is the squared bonus times the inverse covariance.
    """

    features: FeatureMap
    weights: Array
    uncertainty: Array

    @property
    def horizon(self) -> int:
        return self.weights.shape[-3]

    def compute_values(self, obs: Array, max_value: int) -> Array:
        """`[A]` one layer's action values for an observation, clipped at `max_value`."""
        features = self.features(obs)
        variance = (self.uncertainty * features * features[:, None]).sum((1, 2))
        values = (self.weights * features).sum(1) + jnp.sqrt(jnp.maximum(variance, 0))
        return jnp.minimum(values, max_value)

    def init(self, key: Array) -> tuple[()]:
        return ()

    def act(self, key: Array, memory: PyTree, obs: Array, layer: Array) -> tuple[Array, PyTree]:
        return argmax_with_tolerance(take(self, layer).compute_values(obs, self.horizon)), memory
