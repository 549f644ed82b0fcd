"""Simple policies, and ways to compose policies."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp.core.protocols import Cover, Policy, PyTree
from jaxrl_bmdp.core.validation import make_jit_argument
from jaxrl_bmdp.io.tags import stored


@stored("core.uniform")
class Uniform(struct.PyTreeNode):
    """Draws every action uniformly."""

    num_actions: int = struct.field(pytree_node=False)

    def init(self, key: Array) -> tuple[()]:
        return ()

    def act(self, key: Array, memory: PyTree, obs: Array, layer: Array) -> tuple[Array, PyTree]:
        return jax.random.randint(make_philox_key(key), (), 0, self.num_actions, jnp.int32), memory


@stored("core.open_loop")
class OpenLoop(struct.PyTreeNode):
    """Returns `actions[layer]` for any observation."""

    actions: Array

    @property
    def horizon(self) -> int:
        return self.actions.shape[-1]

    def init(self, key: Array) -> tuple[()]:
        return ()

    def act(self, key: Array, memory: PyTree, obs: Array, layer: Array) -> tuple[Array, PyTree]:
        return jnp.asarray(self.actions)[layer], memory


@stored("core.switch")
class Switch(struct.PyTreeNode):
    """Follows `first` before layer `at`, and `second` from there. See `switch`."""

    first: Policy
    second: Policy
    at: Array

    def init(self, key: Array) -> tuple[PyTree, PyTree]:
        first_key, second_key = derive_keys(key, 0, (2,))
        return self.first.init(first_key), self.second.init(second_key)

    def act(self, key: Array, memory: PyTree, obs: Array, layer: Array) -> tuple[Array, PyTree]:
        def act_first() -> tuple[Array, PyTree]:
            action, updated = self.first.act(key, memory[0], obs, layer)
            return jnp.asarray(action, jnp.int32), (updated, memory[1])

        def act_second() -> tuple[Array, PyTree]:
            action, updated = self.second.act(key, memory[1], obs, layer)
            return jnp.asarray(action, jnp.int32), (memory[0], updated)

        return jax.lax.cond(layer < self.at, act_first, act_second)


def switch(first: Policy, second: Policy, *, at: ArrayLike) -> Switch:
    """Composes two policies: the MusIK paper's `first ∘ₜ second`, with t = `at`.

    `second` is a partial policy: it sees nothing before layer `at`, where its memory is fresh.

    >>> zeros, ones = OpenLoop(jnp.zeros(4, int)), OpenLoop(jnp.ones(4, int))
    >>> policy, key = switch(zeros, ones, at=3), jax.random.key(0)
    >>> [int(policy.act(key, policy.init(key), None, layer)[0]) for layer in range(4)]
    [0, 0, 0, 1]
    """
    return Switch(make_jit_argument(first), make_jit_argument(second), jnp.asarray(at, jnp.int32))


@stored("core.roll_in")
class RollIn(struct.PyTreeNode):
    """The paper's unif(Ψ): draws one of a layer's cover policies, and follows it.

    Its memory is the drawn index and that policy's own memory.
    """

    cover: Cover
    layer: Array

    def init(self, key: Array) -> tuple[Array, PyTree]:
        index = jax.random.randint(make_philox_key(key, 1), (), 0, self.cover.num_states, jnp.int32)
        return self.init_for_index(derive_keys(key, 0), index)

    def init_for_index(self, key: Array, index: Array) -> tuple[Array, PyTree]:
        """Returns the first memory of an episode that follows policy `index`."""
        return index, self.cover.policy(self.layer, index).init(key)

    def act(self, key: Array, memory: PyTree, obs: Array, layer: Array) -> tuple[Array, PyTree]:
        index, inner = memory
        action, inner = self.cover.policy(self.layer, index).act(key, inner, obs, layer)
        return action, (index, inner)
