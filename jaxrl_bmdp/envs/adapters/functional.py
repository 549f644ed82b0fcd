"""The base of adapters for libraries whose environments are pure JAX functions."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.envs.adapters.spaces import MASK_KEY, replace_masked_action


class AdapterState(struct.PyTreeNode):
    """The library's own state, the mask of a dict observation, and whether the episode ended."""

    obs: Array
    inner: PyTree
    action_mask: Array | None
    terminated: Array
    truncated: Array


def convert_to_arrays(tree: PyTree) -> PyTree:
    """Converts each leaf to an array. Python numbers stay weakly typed."""
    return jax.tree.map(jnp.asarray, tree)


def _make_state(obs: PyTree, inner: PyTree, *end_flags: Array | bool) -> AdapterState:
    terminated, truncated = (jnp.asarray(flag, bool).reshape(()) for flag in end_flags)
    mask = None
    if isinstance(obs, Mapping) and MASK_KEY in obs:
        mask = jnp.asarray(obs[MASK_KEY], bool).ravel()
        terminated |= ~mask.any()
    leaves = jax.tree.leaves(convert_to_arrays(obs))
    obs = leaves[0] if len(leaves) == 1 else jnp.concatenate([leaf.ravel() for leaf in leaves])
    return AdapterState(obs, convert_to_arrays(inner), mask, terminated, truncated)


def _cast_leaf(leaf: Array, dtype: jnp.dtype) -> Array:
    return leaf if leaf.dtype == dtype else leaf.astype(dtype)


def _promote_leaf(leaf: Array, successor: jax.ShapeDtypeStruct) -> Array:
    if leaf.dtype == successor.dtype:
        return leaf
    with jax.numpy_dtype_promotion("standard"):
        return _cast_leaf(leaf, jnp.result_type(leaf, successor))


def _get_dtypes(tree: PyTree) -> list[jnp.dtype]:
    return [leaf.dtype for leaf in jax.tree.leaves(tree)]


class FunctionalAdapter(struct.PyTreeNode):
    """Freezes an episode that has ended, and gives `reset` and `step` the same types."""

    def reset_inner(self, key: Array) -> tuple[PyTree, PyTree]:
        """Returns the library's first observation and state."""
        raise NotImplementedError

    def step_inner(
        self, key: Array, inner: PyTree, action: Array
    ) -> tuple[PyTree, PyTree, Array, Array, Array]:
        """Returns `(obs, state, reward, terminated, truncated)` of the library, with no reset."""
        raise NotImplementedError

    def is_terminal(self, state: AdapterState) -> Array:
        return state.terminated

    def is_truncated(self, state: AdapterState) -> Array:
        return state.truncated

    def reset(self, key: Array) -> tuple[Array, AdapterState]:
        state = _make_state(*self.reset_inner(key), False, False)
        # A field that starts as an integer may become a float, and then promote other fields.
        while True:
            successor, _ = jax.eval_shape(lambda state: self._advance(key, state, 0), state)
            promoted = jax.tree.map(_promote_leaf, state, successor)
            if _get_dtypes(promoted) == _get_dtypes(state):
                return state.obs, state
            state = promoted

    def step(
        self, key: Array, state: AdapterState, action: Array
    ) -> tuple[Array, AdapterState, Array]:
        has_ended = state.terminated | state.truncated

        def select_leaf(old: Array, new: Array) -> Array:
            return jnp.where(has_ended, old, _cast_leaf(new, old.dtype).reshape(old.shape))

        successor, reward = self._advance(key, state, action)
        successor = jax.tree.map(select_leaf, state, successor)
        return successor.obs, successor, jnp.where(has_ended, 0, reward)

    def _advance(
        self, key: Array, state: AdapterState, action: Array | int
    ) -> tuple[AdapterState, Array]:
        if state.action_mask is not None:
            action = replace_masked_action(state.action_mask, jnp.int32(action))
        obs, inner, reward, *end_flags = self.step_inner(key, state.inner, jnp.int32(action))
        return _make_state(obs, inner, *end_flags), jnp.float32(reward).reshape(())
