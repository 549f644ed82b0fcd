"""Philox 2x32 (Salmon et al., 2011), as JAX key implementations.

`PHILOX_32` gives the same numbers as JAX's `"philox2x32"`. `PHILOX_64` has a second key word, which
it uses as the upper half of the counter. JAX's own Philox generators use `lax.mulhi`, which
jax 0.11 cannot compile into a program for several devices.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.random import define_prng_impl
from jax.interpreters import batching, mlir

WEYL_INCREMENT = 0x9E3779B9
_MULTIPLIER = np.uint64(0xD256D193)
_LOW_BITS = np.uint64(0xFFFFFFFF)
_ROUND_COUNT = 10


def _apply_rounds(key: Array, left: Array, right: Array) -> tuple[Array, Array]:
    # Words stay in the low halves of 64-bit integers. Narrowing each round takes twice as long.
    with jax.enable_x64(True):
        key, left, right = (x.astype(np.uint64) for x in jnp.broadcast_arrays(key, left, right))
        for _ in range(_ROUND_COUNT):
            product = lax.mul(lax.bitwise_and(left, _LOW_BITS), _MULTIPLIER)
            high = lax.shift_right_logical(product, np.uint64(32))
            left, right = lax.bitwise_xor(lax.bitwise_xor(high, right), key), product
            key = lax.add(key, np.uint64(WEYL_INCREMENT))
        return left.astype(np.uint32), right.astype(np.uint32)


def _infer_shapes(*words: jax.core.ShapedArray) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(lax.broadcast_shapes(*(w.shape for w in words)), np.uint32)] * 2


# As a primitive, the rounds are traced once for each shape, and not by every enclosing `vmap`.
_hash_p = Primitive("jaxrl_bmdp_philox")
_hash_p.multiple_results = True
_hash_p.def_abstract_eval(_infer_shapes)
_hash_p.def_impl(jax.jit(_apply_rounds))
batching.defbroadcasting(_hash_p)
mlir.register_lowering(_hash_p, mlir.lower_fun(_apply_rounds, multiple_results=True), inline=False)


def _hash_counter(key: Array, counter: Array) -> list[Array]:
    upper_counter = key[1] if len(key) > 1 else np.uint32(0)
    return _hash_p.bind(*jnp.broadcast_arrays(key[0], upper_counter, counter))


def _make_counters(shape: tuple[int, ...]) -> Array:
    if math.prod(shape) > 2**32:
        raise ValueError(f"one key gives at most 2**32 numbers, but shape is {shape}")
    return lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def _fold_in(key: Array, data: Array | int) -> Array:
    return jnp.stack(_hash_counter(key, jnp.asarray(data, np.uint32))[: len(key)], axis=-1)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _generate_bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    left, right = _hash_counter(key, _make_counters(shape))
    if width == 64:
        return left.astype(np.uint64) << 32 | right.astype(np.uint64)
    return (left ^ right).astype(f"uint{width}")


def _define_implementation(word_count: int) -> Any:
    return define_prng_impl(
        key_shape=(word_count,),
        seed=lambda seed: _fold_in(jnp.zeros(word_count, np.uint32), seed),
        split=lambda key, shape: _fold_in(key, _make_counters(tuple(shape))),
        random_bits=_generate_bits,
        fold_in=_fold_in,
        name=f"jaxrl_bmdp_philox{32 * word_count}",
        tag=f"phlx{32 * word_count}",
    )


PHILOX_32, PHILOX_64 = _define_implementation(1), _define_implementation(2)
