"""`jax.jit` for functions whose arguments may contain user code.

JAX caches a trace by the identity of functions and classes, so it misses a changed global. Here
the cache key also holds a snapshot of what the user code can read. A new snapshot causes a new
trace, which is compiled only if it differs from the earlier ones.
"""

import contextlib
import contextvars
import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, overload

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp._utils.meshes import call_under_mesh
from jaxrl_bmdp._utils.user_code import (
    contains_user_code,
    describe_array,
    describe_callback,
    take_snapshot,
)

_trace_context = jax.make_user_context(None)
"""The snapshot under which JAX is tracing. It is part of the key of every JAX cache."""

_pinned = contextvars.ContextVar[tuple[str | None, Any]]("snapshot", default=(None, None))
"""The pinned snapshot, and the cache of `contains_user_code` for as long as it is pinned."""

_jaxpr_digests = weakref.WeakKeyDictionary[Any, str]()


@contextlib.contextmanager
def pin_snapshot(snapshot: str, *, applies_to_jax_jit: bool = False) -> Iterator[None]:
    """Makes every `jit` call in the block use `snapshot`, and take none of its own.

    Args:
        applies_to_jax_jit: Whether the snapshot also keys the caches of plain `jax.jit`.
    """
    token = _pinned.set((snapshot, {}))
    try:
        with _trace_context(snapshot if applies_to_jax_jit else _trace_context.value):
            yield
    finally:
        _pinned.reset(token)


def _describe_parameter(name: str, value: Any) -> Any:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _hash_jaxpr(value)
    if isinstance(value, tuple | list):
        return [_describe_parameter(name, each) for each in value]
    if name == "callback":
        return describe_callback(value)
    # The other callables are differentiation and batching rules, which this program does not run.
    return None if name.endswith(("_fun", "_thunk", "bwd", "out_trees", "rule")) else repr(value)


def _hash_jaxpr(jaxpr: Any) -> str:
    """A digest of the equations of `jaxpr`, with the constants and callbacks at any depth."""
    if jaxpr in _jaxpr_digests:
        return _jaxpr_digests[jaxpr]
    indices: dict[Any, int] = {}

    def describe_variable(variable: Any) -> Any:
        if isinstance(variable, Literal):
            return describe_array(variable.val)
        return indices.setdefault(variable, len(indices)), variable.aval

    body = getattr(jaxpr, "jaxpr", jaxpr)
    parts: list[Any] = [describe_array(constant) for constant in getattr(jaxpr, "consts", ())]
    parts += map(describe_variable, (*body.constvars, *body.invars))
    for equation in body.eqns:
        parts += [equation.primitive, *map(describe_variable, equation.invars + equation.outvars)]
        parts += [_describe_parameter(*item) for item in equation.params.items()]
    parts += map(describe_variable, body.outvars)
    return _jaxpr_digests.setdefault(jaxpr, hashlib.sha256(repr(parts).encode()).hexdigest())


@functools.lru_cache(maxsize=1024)
def _get_snapshot_record(program: Hashable) -> dict[str, str]:
    """The mutable record of the first snapshot under which `program` was traced."""
    return {}


def _select_snapshot(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The first snapshot under which this call traced to the program that it traces to now."""
    pinned_snapshot, cache = _pinned.get()
    if _trace_context.value is not None or not contains_user_code((args, kwargs), cache):
        return _trace_context.value
    snapshot = pinned_snapshot or take_snapshot((args, kwargs))
    # Under `grad` or `vmap`, equal programs may still differ in their custom rules.
    if is_traced((args, kwargs)):
        return snapshot
    with _trace_context(snapshot):
        traced = jitted.trace(*args, **kwargs)
    structure = jax.tree.structure((args, kwargs)), traced.out_tree
    record = _get_snapshot_record((jitted, _hash_jaxpr(traced.jaxpr), structure))
    return record.setdefault("snapshot", snapshot)


@overload
def jit[F: Callable[..., Any]](function: F, **options: Any) -> F: ...
@overload
def jit[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]: ...
def jit(function: Any = None, **options: Any) -> Any:
    """Like `jax.jit`, but user code in the arguments acts as it would if it were called now.

    The function also runs under any mesh of the caller's; see `call_under_mesh`.
    """
    if function is None:
        return functools.partial(jit, **options)
    jitted = jax.jit(function, **options)

    def wrap_method(method: Any) -> Any:
        def call_method(*args: Any, **kwargs: Any) -> Any:
            with _trace_context(_select_snapshot(jitted, args, kwargs)):
                return method(*args, **kwargs)

        return call_method

    call_jitted = wrap_method(jitted)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return call_under_mesh(lambda args, kwargs: call_jitted(*args, **kwargs), args, kwargs)

    vars(call).update(lower=wrap_method(jitted.lower), eval_shape=wrap_method(jitted.eval_shape))
    return call
