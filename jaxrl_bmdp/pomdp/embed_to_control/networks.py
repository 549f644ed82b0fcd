"""The function approximation of Definition 3.2: φ, ψ and the emission density, as flax modules."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.core.validation import check_index, check_size
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.basis import Basis
from jaxrl_bmdp.pomdp.embed_to_control.windows import Windows
from jaxrl_bmdp.representation.networks import MLP, Scaler, apply_network, check_network

_EMBEDDING_SIZE = 16
_EMBEDDING_INIT = nn.initializers.normal(1.0)


@stored("pomdp.etc.phi_network")
class PhiNetwork(nn.Module):
    """Embeds the state, and sums two linear heads: one by action, and one by layer too."""

    rank: int
    windows: Windows

    @nn.compact
    def __call__(self, state: Array, action: Array, layer: Array) -> Array:
        windows, shape = self.windows, (self.windows.num_actions, _EMBEDDING_SIZE, self.rank)
        embed = nn.Embed(windows.num_symbols, _EMBEDDING_SIZE, embedding_init=_EMBEDDING_INIT)
        shared_heads = self.param("shared_heads", nn.initializers.normal(0.1), shape)
        layer_heads = self.param("layer_heads", nn.initializers.zeros, (windows.horizon, *shape))
        return nn.tanh(embed(state)) @ (shared_heads[action] + layer_heads[layer, action])


@stored("pomdp.etc.psi_network")
class PsiNetwork(nn.Module):
    """Embeds the bottleneck factor, and applies one linear head at every layer."""

    rank: int
    num_states: int

    @nn.compact
    def __call__(self, factor: Array, layer: Array) -> Array:
        embed = nn.Embed(self.rank, _EMBEDDING_SIZE, embedding_init=_EMBEDDING_INIT)
        return nn.Dense(self.num_states)(nn.tanh(embed(factor)))


@stored("pomdp.etc.networks")
class Networks(struct.PyTreeNode):
    """The linen modules of low-rank `etc`, and their training. `None` selects a default.

    The model has S = `num_components` latent states and rank d = `num_states`. Each module takes
    one input, without a batch axis. States, factors, actions and layers are integer scalars.

    Attributes:
        phi: Maps `(state, action, layer)` to `[d]` logits of the bottleneck factor.
        psi: Maps `(factor, layer)` to `[S]` logits of the layer's state.
        emission: Maps a standardised observation to `[S]` logits. Their softmax, normalised over
            the observations, is each state's density relative to the distribution of the data.
        optimizer: By default Adam, at a rate that decays from 0.01 in each round.
        steps: The gradient steps of one fit in one round.
        batch_size: The episodes of one gradient step.
    """

    phi: nn.Module | None = struct.field(pytree_node=False, default=None)
    psi: nn.Module | None = struct.field(pytree_node=False, default=None)
    emission: nn.Module | None = struct.field(pytree_node=False, default=None)
    optimizer: optax.GradientTransformation | None = struct.field(pytree_node=False, default=None)
    steps: int = struct.field(pytree_node=False, default=200)
    batch_size: int = struct.field(pytree_node=False, default=128)

    def get_modules(self, windows: Windows, rank: int) -> tuple[nn.Module, nn.Module, nn.Module]:
        """φ, ψ and the emission module, with the defaults for these sizes."""
        return (
            self.phi or PhiNetwork(rank, windows),
            self.psi or PsiNetwork(rank, windows.num_symbols),
            self.emission or MLP(windows.num_symbols, (32, 32)),
        )

    def check_modules(self, spec: jax.ShapeDtypeStruct, num_components: int) -> None:
        """Refuses what is not a linen module, and an `emission` with the wrong output size."""
        check_size("networks.steps", self.steps)
        check_size("networks.batch_size", self.batch_size)
        for name, module in ("phi", self.phi), ("psi", self.psi):
            if not isinstance(module, nn.Module | None):
                raise TypeError(f"networks.{name} must be a flax.linen module, but is {module!r}")
        if self.emission is not None:
            check_network(
                "networks.emission", self.emission, spec, num_components, "num_components"
            )

    def get_optimizer(self) -> optax.GradientTransformation:
        return self.optimizer or optax.adam(optax.cosine_decay_schedule(0.01, self.steps, 0.05))


@stored("pomdp.etc.network_densities")
class NetworkDensities(Basis):
    """The emission densities of a network, relative to the distribution of the training data.

    Attributes:
        log_normalisers: `[C]` the log of the mean of the network's softmax, over the data.
        samples: `[C, P, ...]` training observations, resampled in proportion to each density.
    """

    module: nn.Module = struct.field(pytree_node=False)
    variables: PyTree
    scaler: Scaler
    log_normalisers: Array
    samples: Array

    def sample(self, key: Array, index: Array) -> Array:
        check_index("index", index, len(self.samples))
        position = jax.random.randint(key, (), 0, self.samples.shape[1])
        return jnp.asarray(self.samples)[index, position]

    def log_densities(self, obs: Array) -> Array:
        def apply_module(obs: Array) -> Array:
            return apply_network(self.module, self.variables, self.scaler, obs)

        logits = jax.vmap(apply_module)(obs.reshape(-1, *self.means.shape[1:]).astype(jnp.float32))
        return jax.nn.log_softmax(logits).reshape(*obs.shape[:-1], -1) - self.log_normalisers

    def points(self, count: int) -> Array:
        """`[C, count, D]` the first `count` of the `samples`, or all of them if there are fewer."""
        return jnp.reshape(self.samples, (*self.samples.shape[:2], -1))[:, :count]
