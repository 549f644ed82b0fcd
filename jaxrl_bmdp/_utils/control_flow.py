"""Control flow that runs on the host when called plainly, and is traced under `jit` or `vmap`.

On the host a body that never runs is never compiled, and Ctrl-C works between iterations.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.trees import PyTree


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf is a tracer, so that its value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _is_concrete_array(value: Any) -> bool:
    return isinstance(value, Array) and not isinstance(value, jax.core.Tracer)


def to_host[T](tree: T) -> T:
    """`tree` with NumPy arrays in place of concrete JAX arrays, for use with `get_namespace`."""
    return jax.tree.map(lambda leaf: np.asarray(leaf) if _is_concrete_array(leaf) else leaf, tree)


def get_namespace(tree: PyTree) -> Any:
    """`jax.numpy` if `tree` is traced, and otherwise `numpy`, which compiles nothing."""
    return jnp if is_traced(tree) else np


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, where even constants are traced."""
    return is_traced(jax.device_put(0))


def run_while[T](condition: Callable[[T], ArrayLike], body: Callable[[T], T], value: T) -> T:
    """Applies `body` while `condition` holds, like `jax.lax.while_loop`."""
    while not is_traced((value, should_continue := condition(value))):
        if not should_continue:
            return value
        value = body(value)
    return jax.lax.while_loop(condition, body, value)


def _convert_closure[T](
    function: Callable[..., T], *args: PyTree
) -> tuple[Callable[..., T], list[Any]]:
    """`function` with the arrays that it closes over as a first argument, and those arrays."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)

    def call(constants: list[Any], *args: PyTree) -> T:
        outputs = jax.core.eval_jaxpr(traced.jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call, list(traced.consts)


def apply_if[T](condition: ArrayLike, body: Callable[[T], T], value: T) -> T:
    """Applies `body` if `condition` holds.

    Under `vmap`, `jax.lax.cond` runs its branches for every seed. This is a loop of zero or one
    iterations, which costs nothing when no seed needs it.
    """
    if not is_traced(condition):
        return body(value) if condition else value
    call, constants = _convert_closure(body, value)

    def run_once(carry: tuple[Array, T]) -> tuple[Array, T]:
        # XLA would hoist what depends on the constants alone out of the loop, and always run it.
        _, tied = jax.lax.optimization_barrier((carry[0], constants))
        return jnp.zeros((), bool), call(tied, carry[1])

    return jax.lax.while_loop(lambda c: c[0], run_once, (jnp.asarray(condition, bool), value))[1]


def call_unbatched[T](function: Callable[[], T]) -> T:
    """Calls `function`. On one CPU device, a `vmap` over what it reads runs one element at a time.

    A batched loop runs until its last element ends, takes every branch for all, and copies its
    carry in each iteration. Only an accelerator makes up for that.
    """
    if jax.default_backend() != "cpu" or jax.device_count() > 1:
        return function()
    call, constants = _convert_closure(function)
    return jax.custom_batching.sequential_vmap(call)(constants)
