"""Built-in networks, and the input of any linen module. A module maps one observation to logits."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.io.tags import stored

_MAX_CATEGORICAL_ENTRIES = 8


def _is_categorical(obs: Array | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(obs.dtype, jnp.integer) and obs.size <= _MAX_CATEGORICAL_ENTRIES


def convert_to_float(obs: Array) -> Array:
    """One observation as float32. Up to 8 integers are treated as categorical, as their bits."""
    if _is_categorical(obs):
        bits = jnp.arange(8 * obs.dtype.itemsize, dtype=obs.dtype)
        obs = (obs.reshape(-1, 1) >> bits).ravel() & 1
    return obs.astype(jnp.float32)


@stored("representation.scaler")
class Scaler(struct.PyTreeNode):
    """Centres each entry of `convert_to_float` observations, and scales all by one factor.

    One factor for all avoids amplifying entries that hold only low-variance noise.
    """

    mean: Array
    scale: Array

    @classmethod
    def fit(cls, observations: Array, weights: Array | None = None) -> Scaler:
        """The scaler after which the (weighted) batch has mean 0 and a mean square of 1."""
        values = jax.vmap(convert_to_float)(observations)
        weights = jnp.ones(len(values), jnp.float32) if weights is None else weights
        weights = (weights / jnp.maximum(weights.sum(), 1)).astype(jnp.float32)
        # Offsets from one row are exactly 0 for constant data, where a sum has rounding error.
        origin = values[jnp.argmax(weights)]
        offset = jnp.tensordot(weights, values - origin, 1)
        variance = jnp.tensordot(weights, (values - origin - offset) ** 2, 1).mean()
        return cls(origin + offset, jnp.where(variance > 0, jax.lax.rsqrt(variance), 1))

    def __call__(self, obs: Array) -> Array:
        return (convert_to_float(obs) - self.mean) * self.scale

    def prepare_input(self, module: nn.Module, obs: Array) -> Array:
        """The input of `module`. A user's module receives integers unchanged, to embed or scale."""
        module = module.module if isinstance(module, ConcatenatedEnsemble) else module
        is_integer = jnp.issubdtype(obs.dtype, jnp.integer)
        return obs if is_integer and not isinstance(module, BuiltInNetwork) else self(obs)


class BuiltInNetwork(nn.Module):
    """The base of this library's networks, which take scaled float32 input."""


@stored("representation.linear")
class Linear(BuiltInNetwork):
    """An affine map of the flattened observation."""

    outputs: int

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        return nn.Dense(self.outputs)(obs.ravel())


@stored("representation.mlp")
class MLP(BuiltInNetwork):
    """Hidden layers of the given widths. `activation` names a function of `jax.nn`."""

    outputs: int
    hidden: tuple[int, ...] = (32,)
    activation: str = "relu"

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        features = obs.ravel()
        for width in self.hidden:
            features = getattr(jax.nn, self.activation)(nn.Dense(width)(features))
        return nn.Dense(self.outputs)(features)


@stored("representation.conv")
class Conv(BuiltInNetwork):
    """Strided 3 by 3 convolutions on `[height, width]` or `[height, width, channels]` images."""

    outputs: int
    channels: tuple[int, ...] = (8, 16)

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        features = jnp.atleast_3d(obs)
        for count in self.channels:
            features = nn.relu(nn.Conv(count, (3, 3), strides=2)(features))
        return nn.Dense(self.outputs)(features.ravel())


@stored("representation.concatenated_ensemble")
class ConcatenatedEnsemble(nn.Module):
    """Separately trained copies of `module`, concatenated to `outputs` logits."""

    module: nn.Module
    outputs: int

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        logits = self.module(obs)
        copies = range(1, -(-self.outputs // logits.size))
        others = (self.module.copy(name=f"copy_{index}")(obs) for index in copies)
        return jnp.concatenate([logits, *others])[: self.outputs]


def make_initializer(module: nn.Module, spec: jax.ShapeDtypeStruct) -> Callable[[Array], PyTree]:
    """The function from a key to fresh variables of `module`, for observations like `spec`."""

    def init(key: Array) -> PyTree:
        obs = jnp.zeros(spec.shape, spec.dtype)
        key = make_philox_key(key) if isinstance(module, BuiltInNetwork) else key
        return module.init(key, Scaler.fit(obs[None]).prepare_input(module, obs))

    return init


def apply_network(module: nn.Module, variables: PyTree, scaler: Scaler, obs: Array) -> Array:
    """The logits of `module` for one raw observation."""
    return jnp.asarray(module.apply(variables, scaler.prepare_input(module, obs)), jnp.float32)


class ScaledNetwork(struct.PyTreeNode):
    """A module with the scaler of its input, for observations like `spec`."""

    module: nn.Module = struct.field(pytree_node=False)
    spec: jax.ShapeDtypeStruct = struct.field(pytree_node=False)
    scaler: Scaler

    @classmethod
    def create(
        cls, module: nn.Module, observations: Array, standardize: bool, weights: Array | None = None
    ) -> ScaledNetwork:
        """Fits the scaler to the (weighted) `observations`, or uses the identity."""
        scaler = Scaler.fit(observations, weights)
        if not standardize:
            scaler = Scaler(jnp.zeros_like(scaler.mean), jnp.float32(1))
        return cls(module, jax.ShapeDtypeStruct(observations.shape[1:], observations.dtype), scaler)

    def init(self, key: Array) -> PyTree:
        return make_initializer(self.module, self.spec)(key)

    def apply(self, variables: PyTree, batch: Array) -> Array:
        """`[B, outputs]` the logits of a batch of raw observations."""
        return jax.vmap(lambda obs: apply_network(self.module, variables, self.scaler, obs))(batch)


def infer_output_shape(name: str, module: nn.Module, spec: jax.ShapeDtypeStruct) -> tuple[int, ...]:
    """The shape that the argument `name`, a linen `module`, gives for one observation."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"{name} must be a flax.linen module instance, but is {module!r}")

    def compute_logits(obs: Array) -> Array:
        variables = make_initializer(module, spec)(jax.random.key(0))
        return apply_network(module, variables, Scaler.fit(obs[None]), obs)

    return jax.eval_shape(compute_logits, spec).shape


def check_network(
    name: str, module: nn.Module, spec: jax.ShapeDtypeStruct, size: int, size_name: str
) -> None:
    """Raises an error unless `module` maps one observation to `[size]` logits."""
    if (shape := infer_output_shape(name, module, spec)) != (size,):
        raise ValueError(
            f"{name} must map one observation to [{size_name}] = ({size},) logits, "
            f"but gives shape {shape}; change the size of its last layer"
        )
