"""A learned decoder, from one observation to a code."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.trees import make_stacked_zeros
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.clustering import LinearClassifier
from jaxrl_bmdp.representation.networks import Scaler, apply_network, make_initializer


@stored("representation.decoder")
class Decoder(struct.PyTreeNode):
    """The MusIK paper's φ: assigns an observation to a cell, and looks up the code of that cell.

    The parameters of every kind are always present, so decoders can be stacked by layer.

    Attributes:
        modules: The architectures of the networks.
        kind: What assigns the cell: 0 for `classifier`, and otherwise `modules[kind - 1]`.
        scaler: Standardises the observation, for every kind.
        classifier: An affine map of the flattened observation.
        variables: The variables of each module.
        codes: `[cells]` the code of each cell. Cells may share a code.
    """

    modules: tuple[nn.Module, ...] = struct.field(pytree_node=False)
    kind: Array
    scaler: Scaler
    classifier: LinearClassifier
    variables: tuple[PyTree, ...]
    codes: Array

    @classmethod
    def create(
        cls, modules: tuple[nn.Module, ...], spec: jax.ShapeDtypeStruct, num_cells: int
    ) -> Decoder:
        """The decoder that assigns code 0 to every observation like `spec`."""
        scaler = make_stacked_zeros(jax.eval_shape(lambda obs: Scaler.fit(obs[None]), spec))
        key = jax.random.key(0)
        variables = tuple(jax.eval_shape(make_initializer(each, spec), key) for each in modules)
        return cls(
            modules=modules,
            kind=jnp.zeros((), jnp.int32),
            scaler=scaler,
            classifier=LinearClassifier.create(scaler.mean.size, num_cells),
            variables=make_stacked_zeros(variables),
            codes=jnp.arange(num_cells, dtype=jnp.int32),
        )

    @property
    def is_network(self) -> Array:
        """Whether one of `modules` assigns the cell."""
        return self.kind > 0

    def with_network(self, variables: PyTree) -> Decoder:
        """This decoder, or stack of decoders, switched to its only module with `variables`."""
        return self.replace(kind=jnp.ones_like(self.kind), variables=(variables,))

    def compute_cell(self, obs: Array) -> Array:
        """The cell of one observation."""

        def apply_classifier() -> Array:
            return self.classifier(self.scaler(obs).ravel()).argmax().astype(jnp.int32)

        def apply_module(module: nn.Module, variables: PyTree) -> Array:
            return apply_network(module, variables, self.scaler, obs).argmax().astype(jnp.int32)

        networks = zip(self.modules, self.variables, strict=True)
        branches = (functools.partial(apply_module, *network) for network in networks)
        return jax.lax.switch(self.kind, [apply_classifier, *branches])

    def __call__(self, obs: Array) -> Array:
        return jnp.asarray(self.codes)[self.compute_cell(obs)]


@stored("representation.identity_decoder")
class IdentityDecoder(struct.PyTreeNode):
    """The decoder of an observation that is the state's index."""

    def __call__(self, obs: Array) -> Array:
        return obs.reshape(()).astype(jnp.int32)
