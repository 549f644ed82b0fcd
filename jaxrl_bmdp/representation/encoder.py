"""One encoder for all layers: exact matching, or a codebook over inputs and network features."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.control_flow import get_namespace, is_traced, to_host
from jaxrl_bmdp._utils.trees import PyTree, make_full, make_stacked_zeros
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.codebook import INACTIVE, Codebook
from jaxrl_bmdp.representation.indexing import ABSENT, KeyIndex, hash_array, hash_integers
from jaxrl_bmdp.representation.networks import Scaler, apply_network, make_initializer

MAX_INPUTS = 1280
"""Larger observations are reduced to this many features by a count sketch."""

MAX_CLUSTERS = 1024
"""The largest capacity of a codebook."""


def _sketch(values: Array) -> Array:
    """Adds randomly signed blocks of `values`, which preserves distances on average."""
    if values.size <= MAX_INPUTS:
        return values
    signs = 1 - 2 * jnp.float32(hash_integers(np.arange(values.size)) & 1)
    return jnp.pad(values * signs, (0, -values.size % MAX_INPUTS)).reshape(-1, MAX_INPUTS).sum(0)


@stored("representation.encoder")
class Encoder(struct.PyTreeNode):
    """Maps an observation to one of K codes.

    Attributes:
        is_exact: Whether each distinct observation is a code. An unseen one is `ABSENT`.
        index: The hashes of those observations.
        scaler: Standardizes observations for `codebook` and `module`.
        module: A network from an observation to a vector of features.
        variables: The network's variables.
        is_trained: Whether the network is in use. Until then its features are 0.
        uses_inputs: Whether the codebook sees the observation itself beside those features.
        codebook: The codes, if the encoder is not exact.
    """

    is_exact: Array
    index: KeyIndex
    scaler: Scaler
    variables: PyTree
    is_trained: Array
    codebook: Codebook
    module: nn.Module = struct.field(pytree_node=False)
    uses_inputs: bool = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        module: nn.Module,
        uses_inputs: bool,
        spec: jax.ShapeDtypeStruct,
        horizon: int,
        num_actions: int,
        capacity: int,
        clusters: int,
    ) -> Encoder:
        """An encoder that has seen nothing, for observations like `spec`.

        Args:
            capacity: The room for codes (K), of which the codebook has `clusters`.
        """

        def make_zeros(function: Callable[..., PyTree], argument: PyTree) -> PyTree:
            shapes = jax.eval_shape(function, argument)
            return jax.tree.map(lambda leaf: make_full(leaf.shape, 0, leaf.dtype), shapes)

        encoder = cls(
            is_exact=make_full((), uses_inputs, bool),
            index=KeyIndex.create(capacity),
            scaler=make_zeros(lambda obs: Scaler.fit(obs[None]), spec),
            variables=make_zeros(make_initializer(module, spec), jax.random.key(0)),
            is_trained=make_full((), False, bool),
            codebook=Codebook.create(1, horizon, num_actions, clusters),
            module=module,
            uses_inputs=uses_inputs,
        )
        size = jax.eval_shape(encoder.compute_features, spec).size
        return encoder.replace(codebook=Codebook.create(size, horizon, num_actions, clusters))

    @property
    def capacity(self) -> int:
        return self.index.capacity

    @property
    def code_count(self) -> Array:
        """The number of codes in use."""
        is_exact, size, bias = values = to_host(
            (self.is_exact, self.index.size, self.codebook.bias)
        )
        return get_namespace(values).where(is_exact, size, (bias > INACTIVE).sum(-1, dtype="i4"))

    @property
    def num_actions(self) -> int:
        return self.codebook.log_transitions.shape[-2]

    def specialize(self) -> Encoder:
        """This encoder without the parts that `assign_code` skips, which then are not compiled."""
        if is_traced(self.is_exact):
            return self
        unused = ("scaler", "variables", "codebook") if self.is_exact else ("index",)
        return self.replace(**dict.fromkeys(unused))

    def compute_learned_features(self, obs: Array) -> Array:
        """The network's features for one observation."""

        def run_network() -> Array:
            return apply_network(self.module, self.variables, self.scaler, obs)

        zeros = make_stacked_zeros(jax.eval_shape(run_network))
        return jax.lax.cond(self.is_trained, run_network, lambda: zeros)

    def compute_features(self, obs: Array) -> Array:
        """`[d]` the features that the codebook sees, for one observation."""

        learned = self.compute_learned_features(obs)
        inputs = _sketch(self.scaler(obs).ravel())
        return jnp.concatenate([inputs, learned]) if self.uses_inputs else learned

    def assign_code(
        self, obs: Array, layer: ArrayLike, previous: tuple[Array, Array] | None = None
    ) -> Array:
        """The code of one observation.

        Args:
            previous: The code and the action of the step before, which decide between codes that
                the observation alone leaves ambiguous. They are ignored in layer 0.
        """

        def classify() -> Array:
            logits = self.codebook.compute_logits(self.compute_features(obs), layer)
            if previous is not None:
                logits += self.codebook.get_log_prior(layer, *previous)
            return logits.argmax().astype(jnp.int32)

        def match() -> Array:
            return self.index.find(hash_array(obs))

        if self.index is None or self.codebook is None:
            return classify() if self.index is None else match()
        return jax.lax.cond(self.is_exact, match, classify)

    def compute_probabilities(self, obs: Array) -> Array:
        """`[K]` the probability of each code. They are all 0 for an `ABSENT` code."""

        def match() -> Array:
            code = self.index.find(hash_array(obs))
            return jnp.float32((jnp.arange(self.capacity) == code) & (code != ABSENT))

        def classify() -> Array:
            logits = self.codebook.compute_logits(self.compute_features(obs), None)
            return jnp.pad(jax.nn.softmax(logits), (0, self.capacity - logits.size))

        return jax.lax.cond(self.is_exact, match, classify)
