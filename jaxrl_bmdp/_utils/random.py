"""Inexpensive random keys for the innermost loops.

On a CPU, JAX's default generator compiles to a separate loop at every use, which dominates the
time to compile a rollout. Philox fuses with the code around it. User code still gets keys of the
default implementation, which some samplers require.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.philox import PHILOX_32, PHILOX_64, WEYL_INCREMENT


def _get_key_data(key: Array) -> Array:
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(key) if is_typed else jnp.asarray(key)


def _fold_words(words: Array, stream: ArrayLike) -> Array:
    """A 32-bit hash that is a bijection of `stream`, and of each word, when the rest are fixed."""
    folded = jnp.asarray(stream).astype(jnp.uint32) + np.uint32(1)
    for word in words:
        folded = folded * np.uint32(WEYL_INCREMENT) + word
    return folded


def make_philox_key(key: Array, stream: ArrayLike = 0) -> Array:
    """A 64-bit Philox key for the library's own draws. Each `stream` of `key` is independent.

    For one `stream`, distinct 64-bit keys give distinct Philox keys.
    """
    words = _get_key_data(key)
    data = jnp.stack([_fold_words(words, stream), words[0]])
    return jax.random.wrap_key_data(data, impl=PHILOX_64)


def make_instance_key(key: Array) -> Array:
    """A Philox key with 32 bits of `key`, for drawing an environment's instance.

    Checkpoints identify an environment by its arrays, so these draws must never change.
    """
    return jax.random.wrap_key_data(_fold_words(_get_key_data(key), 0)[None], impl=PHILOX_32)


def derive_keys(key: Array, stream: ArrayLike, shape: tuple[int, ...] = ()) -> Array:
    """Default-implementation keys of the given `shape`, like `split` after `fold_in`."""
    words = jax.random.bits(make_philox_key(key, stream), (*shape, 2), jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")
