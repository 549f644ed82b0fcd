"""Covers and Markov policies. Their layer policies are stacked, so layer indices can be traced."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.block.layer_policies import LayerPolicy
from jaxrl_bmdp.core.policies import Switch, Uniform
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.core.validation import check_index
from jaxrl_bmdp.io.tags import stored


@stored("block.goal_conditioned_policy")
class GoalConditionedPolicy(struct.PyTreeNode):
    """Algorithm 3: follows policy `index` of layer `goal`. Its memory is the current index.

    It is also a partial policy: it can start at any layer before `goal`.
    """

    cover: StackedCover
    goal: Array
    index: Array

    def init(self, key: Array) -> Array:
        return self.index

    def act(self, key: Array, memory: Array, obs: Array, layer: Array) -> tuple[Array, Array]:
        return self.cover.select_action(self.goal, memory, obs, layer)


class StackedCover(struct.PyTreeNode):
    """The base of the library's covers: stacked `layer_policies`, and their sizes."""

    layer_policies: LayerPolicy
    horizon: int = struct.field(pytree_node=False)
    num_states: int = struct.field(pytree_node=False)
    num_actions: int = struct.field(pytree_node=False)

    def select_action(
        self, goal: Array, index: Array, obs: Array, layer: Array
    ) -> tuple[Array, Array]:
        """The action at `layer` and the next index, for policy `index` of layer `goal`."""
        raise NotImplementedError

    def policy(self, layer: ArrayLike, index: ArrayLike) -> Switch:
        """The policy that reaches target `index` in `layer` actions, then acts uniformly."""
        check_index("layer", layer, self.horizon)
        check_index("index", index, self.num_states)
        goal = jnp.asarray(layer, jnp.int32)
        policy = GoalConditionedPolicy(self, goal, jnp.asarray(index, jnp.int32))
        return Switch(policy, Uniform(self.num_actions), goal)


@stored("block.backward_cover")
class BackwardCover(StackedCover):
    """Each layer's policies were built backwards. `layer_policies[h, t]` acts at t for goal h."""

    def select_action(
        self, goal: Array, index: Array, obs: Array, layer: Array
    ) -> tuple[Array, Array]:
        label = take(self.layer_policies, (goal, layer)).select_label(obs, index)
        return label % self.num_actions, label // self.num_actions


@stored("block.composed_cover")
class ComposedCover(StackedCover):
    """Each policy extends one of the previous layer by a step. `layer_policies[t]` acts at t.

    Attributes:
        targets: `[H, H, S]`. Policy i of layer h has the target `targets[h, t, i]` at layer t.
    """

    targets: Array

    def select_action(
        self, goal: Array, index: Array, obs: Array, layer: Array
    ) -> tuple[Array, Array]:
        targets = jnp.asarray(self.targets)[goal, layer]
        return take(self.layer_policies, layer).select_label(obs, targets[index], targets), index


@stored("block.searched_cover")
class SearchedCover(StackedCover):
    """Each policy was found by PSDP. `layer_policies[h, i, t]` acts at t for policy i of goal h."""

    def select_action(
        self, goal: Array, index: Array, obs: Array, layer: Array
    ) -> tuple[Array, Array]:
        def select_for_policy(policy_index: Array) -> Array:
            policy = take(self.layer_policies, (goal, policy_index, layer))
            return policy.select_label(obs, jnp.zeros((), jnp.int32))

        return jax.lax.map(select_for_policy, jnp.arange(self.num_states))[index], index


@stored("block.markov_policy")
class MarkovPolicy(struct.PyTreeNode):
    """Takes the action that `layer_policies[layer]` selects for its only target."""

    layer_policies: LayerPolicy

    @property
    def horizon(self) -> int:
        return len(jax.tree.leaves(self.layer_policies)[0])

    def init(self, key: Array) -> tuple[()]:
        return ()

    def act(self, key: Array, memory: PyTree, obs: Array, layer: Array) -> tuple[Array, PyTree]:
        return take(self.layer_policies, layer).select_label(obs, jnp.zeros((), jnp.int32)), memory
