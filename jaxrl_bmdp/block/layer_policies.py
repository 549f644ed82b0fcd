"""The policy of one layer, which selects a label given an observation and a target.

The label is an action, or for MusIK an action and the next target: `target * A + action`.
"""

from collections.abc import Callable
from typing import Protocol, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.networks import Scaler, apply_network


class LayerPolicy(Protocol):
    """The MusIK paper's argmax of f(· | φ(x), i), as a pytree."""

    def select_label(self, obs: Array, target: Array, active_targets: Array | None = None) -> Array:
        """The label. `active_targets` lists every target that the batch's episodes may have."""

    def reindex_targets(self, targets: Array) -> Self:
        """The policy whose target i is this policy's `targets[i]`."""


@stored("block.tabular_layer_policy")
class TabularLayerPolicy(struct.PyTreeNode):
    """Decodes the observation, and looks up the label in the `[codes, targets]` table `labels`."""

    decoder: Callable[[Array], Array]
    labels: Array

    def select_label(self, obs: Array, target: Array, active_targets: Array | None = None) -> Array:
        return self.labels[self.decoder(obs), target]

    def reindex_targets(self, targets: Array) -> TabularLayerPolicy:
        return self.replace(labels=self.labels[:, targets])


@stored("block.network_layer_policy")
class NetworkLayerPolicy(struct.PyTreeNode):
    """Scores the labels with one network for each target. `variables` is stacked by target."""

    module: nn.Module = struct.field(pytree_node=False)
    scaler: Scaler
    variables: PyTree

    def select_label(self, obs: Array, target: Array, active_targets: Array | None = None) -> Array:
        # The episodes of a batch differ in target. Applying every active head to all of them is
        # much cheaper than gathering weights for each.
        def select_for_head(head: Array) -> Array:
            def apply_head() -> Array:
                scores = apply_network(self.module, take(self.variables, head), self.scaler, obs)
                return jnp.argmax(scores).astype(jnp.int32)

            if active_targets is None:
                return apply_head()
            is_active = (active_targets == head).any()
            return jax.lax.cond(is_active, apply_head, lambda: jnp.zeros((), jnp.int32))

        heads = jnp.arange(len(jax.tree.leaves(self.variables)[0]))
        return jax.lax.map(select_for_head, heads)[target]

    def reindex_targets(self, targets: Array) -> NetworkLayerPolicy:
        return self.replace(variables=take(self.variables, targets))
