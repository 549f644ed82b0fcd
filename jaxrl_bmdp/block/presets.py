"""The published networks and settings, by name."""

import flax.linen as nn
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp.core.training import Training
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.networks import BuiltInNetwork

ADAM = optax.adam(1e-3)


@stored("block.projection")
class Projection(BuiltInNetwork):
    """The MusIK paper's decoder: a matrix, with no bias."""

    outputs: int

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        orthogonal = nn.initializers.orthogonal()
        return nn.Dense(self.outputs, use_bias=False, kernel_init=orthogonal)(obs.ravel())


@stored("block.tanh_head")
class TanhHead(BuiltInNetwork):
    """One hidden tanh layer. If `bound` is set, a last tanh keeps the outputs within it."""

    outputs: int
    hidden: int
    bound: float | None = None

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        orthogonal = nn.initializers.orthogonal()
        features = jnp.tanh(nn.Dense(self.hidden, kernel_init=orthogonal)(obs.ravel()))
        outputs = nn.Dense(self.outputs, kernel_init=orthogonal)(features)
        return outputs if self.bound is None else self.bound * jnp.tanh(outputs)


class Preset(struct.PyTreeNode):
    """A learner's networks and training. Published networks see unscaled observations."""

    decoder: nn.Module = struct.field(pytree_node=False)
    head: nn.Module | None = struct.field(pytree_node=False)
    training: Training


def make_musik_presets(num_states: int, num_actions: int, *, values: bool) -> dict[str, Preset]:
    """The settings of the paper's appendix C, and those of its authors' code.

    Args:
        values: Whether the head gives PSDP's action values, and not MusIK.comp's logits.
    """
    decoder = Projection(num_states)
    paper = TanhHead(num_actions, 400, bound=1.0 if values else None)
    authors = TanhHead(num_actions, 200, bound=1.0 if values else 0.1)
    return {
        "paper": Preset(decoder, paper, Training(ADAM, steps=128, batch_size=8196)),
        "authors": Preset(decoder, authors, Training(ADAM, steps=128, batch_size=4096)),
    }
