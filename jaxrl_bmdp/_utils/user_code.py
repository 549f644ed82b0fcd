"""Digests of user code, with the Python state that it can read.

One walker follows functions to their globals, closures and defaults, and objects to their
attributes and classes. Its `_Scope` says what the digest must distinguish.
"""

import enum
import functools
import gc
import hashlib
import site
import sys
import types
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxrl_bmdp._utils.bytecode import CodeSummary, summarize_code
from jaxrl_bmdp._utils.trees import PyTree

_PACKAGE = __name__.partition(".")[0]
_PURE_PACKAGES = frozenset(
    {_PACKAGE, "jax", "jaxlib", "flax", "optax", "chex", "numpy", "scipy", "ml_dtypes"}
    | {"abc", "builtins", "collections", "copy", "dataclasses", "enum", "functools"}
    | {"itertools", "math", "numbers", "operator", "reprlib", "types", "typing", "warnings"}
)
"""Packages whose functions are taken to depend on their arguments and closures alone."""

_IMPURE_NAMES = frozenset(
    {"open", "input", "eval", "exec", "globals", "__import__"}
    | {"load", "loadtxt", "genfromtxt", "fromfile", "memmap"}
)
"""The exceptions in those packages."""

_SCALARS = (types.NoneType, int, float, complex, str, bytes, np.generic, np.dtype, range)
_DYNAMIC_LEAF_TYPES = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, int, float)
_MAX_DEPTH, _MAX_OBJECTS = 100, 20_000


class _Scope(enum.Enum):
    """What a digest depends on.

    Attributes:
        TRACE: The contents and identities of objects. It is unique if any cannot be inspected.
        CALLBACK: Only the identities of mutable objects, whose contents are read at run time.
        FILE: Only contents, without counters and logs, so it is equal across runs and processes.
    """

    TRACE, CALLBACK, FILE = range(3)


class _UninspectableError(Exception):
    """The state cannot be enumerated."""


def compute_digest(data: bytes) -> str:
    """Returns a hash of `data` as 12 hexadecimal digits."""
    return hashlib.sha256(data).hexdigest()[:12]


def describe_array(array: Any) -> str:
    """Returns the dtype, the shape and a hash of the contents. Unique if they cannot be read."""
    contents = array = array if isinstance(array, jax.Array) else np.asarray(array)
    if isinstance(array, jax.Array):
        is_abstract = isinstance(array, jax.core.Tracer) or array.is_deleted()
        if is_abstract or not (array.is_fully_addressable or array.is_fully_replicated):
            return uuid.uuid4().hex
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                contents = jax.random.key_data(array)
    return f"{array.dtype}{list(array.shape)}#{compute_digest(np.asarray(contents).tobytes())}"


def _get_package(module_name: Any) -> str:
    return str(module_name).partition(".")[0].lstrip("_")


def is_library_module(name: str) -> bool:
    """Returns whether a module is in the standard library, an installed package or this one."""
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    is_installed = path.startswith((*site.getsitepackages(), site.getusersitepackages()))
    package = _get_package(name)
    is_builtin = package == _PACKAGE or package in sys.stdlib_module_names
    return is_builtin or (is_installed and name != "__main__")


@dataclass
class _Walker:
    """One pass over an object graph.

    Attributes:
        has_user_code: Whether a function, class or module from outside the libraries was reached.
        digests: The objects reached so far, which are kept alive so that no id is reused.
        loaded: In the scope `FILE`, the `CodeSummary.loaded` of all user functions so far.
        read: Likewise, their `CodeSummary.read`.
    """

    scope: _Scope
    has_user_code: bool = False
    digests: dict[tuple[int, int], tuple[Any, str]] = field(default_factory=dict)
    loaded: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)

    def hash_root(self, root: Any) -> str:
        try:
            return self._hash_value((root,), depth=0)
        except _UninspectableError:
            self.has_user_code = True
            return uuid.uuid4().hex

    def _hash_value(self, value: Any, depth: int) -> str:
        if issubclass(type(value), _SCALARS):
            return repr(value)
        if self.scope is _Scope.FILE:
            if depth > _MAX_DEPTH or isinstance(value, jax.core.Tracer):
                return "..."
        elif depth > _MAX_DEPTH or len(self.digests) > _MAX_OBJECTS:
            raise _UninspectableError
        # A module is visited again if more of its members may have been read since.
        key = id(value), len(self.read) if isinstance(value, types.ModuleType) else 0
        if key not in self.digests:
            self.digests[key] = value, f"cycle at depth {depth}"
            parts = [self._hash_value(child, depth + 1) for child in self._list_children(value)]
            text = repr(sorted(parts) if isinstance(value, set | frozenset) else parts)
            self.digests[key] = value, compute_digest(text.encode())
        return self.digests[key][1]

    def _is_user_module(self, name: str) -> bool:
        if self.scope is _Scope.FILE:
            return not is_library_module(name)
        if (package := _get_package(name)) in _PURE_PACKAGES:
            return False
        if package in sys.stdlib_module_names and self.scope is _Scope.TRACE:
            raise _UninspectableError
        self.has_user_code = True
        return True

    def _list_children(self, value: Any) -> Iterable[Any]:
        """Returns the objects that determine the behavior of `value`."""
        match value:
            case tuple() | frozenset():
                return type(value), *value
            case types.FunctionType():
                return self._list_function_inputs(value)
            case types.MethodType() | types.BuiltinFunctionType():
                return getattr(value, "__func__", None) or value.__name__, value.__self__
            case functools.partial():
                return value.func, value.args, *value.keywords.items()
            case type() | types.ModuleType():
                return self._list_members(value)
            case enum.Enum():
                return type(value), value.name, value.value
            case nn.Module():
                return type(value), *_list_fields(value)
            case jax.Array():
                return (describe_array(value),)
            case jax.tree_util.PyTreeDef():
                cls, static = value.node_data() or (None, None)
                return cls, tuple(static) if type(static) is list else static, *value.children()
        return self._list_instance_state(value)

    def _list_function_inputs(self, function: types.FunctionType) -> Iterable[Any]:
        summary = summarize_code(code := function.__code__)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        variables = {name: cell.cell_contents for name, cell in cells if gc.get_referents(cell)}
        keyword_defaults = function.__kwdefaults__ or {}
        inputs: list[Any] = [summary.digest, function.__defaults__, *keyword_defaults.items()]
        # `functools.wraps` copies `__module__`, and the globals show where the code is from.
        if not self._is_user_module(function.__globals__.get("__name__", "builtins")):
            # A library's captured dict, such as `kwargs`, is constant, and may be new in each call.
            return inputs + [(*x.items(),) if type(x) is dict else x for x in variables.values()]
        if self.scope is _Scope.CALLBACK:
            return *inputs, *variables.items(), id(function.__globals__)
        names = summary.loaded
        if self.scope is _Scope.FILE:
            names = summary.read
            self.loaded |= summary.loaded
            self.read |= summary.read
        elif _is_impure(summary):
            raise _UninspectableError
        else:
            inputs += [*map(sys.modules.get, summary.imports), *vars(function).items()]
        variables = function.__globals__ | variables
        return inputs + [(name, variables[name]) for name in sorted(names & variables.keys())]

    def _list_members(self, value: type | types.ModuleType) -> Iterator[Any]:
        """Yields lazily, as does `_remove_outputs`, so that functions are analyzed before data."""
        is_class = isinstance(value, type)
        is_user_code = self._is_user_module(value.__module__ if is_class else value.__name__)
        if not is_user_code or self.scope is _Scope.CALLBACK:
            yield value.__name__ if self.scope is _Scope.FILE else id(value)
            return
        if self.scope is _Scope.TRACE and _is_native(value):
            raise _UninspectableError
        members = [item for item in vars(value).items() if _is_user_member(*item)]
        if self.scope is _Scope.FILE and not is_class:
            members = [(name, member) for name, member in members if f".{name}" in self.read]
        yield from getattr(value, "__bases__", ())
        yield from (item for item in members if callable(item[1]))
        yield from self._remove_outputs(item for item in members if not callable(item[1]))

    def _remove_outputs(self, attributes: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Omits the counters and logs: the attributes that user code loads only to modify them."""
        for name, attribute in attributes:
            if f".{name}" in self.read or f".{name}" not in self.loaded:
                yield name, attribute

    def _list_instance_state(self, value: Any) -> Iterator[Any]:
        yield (cls := type(value))
        self.has_user_code |= cls is types.SimpleNamespace
        if self.scope is not _Scope.FILE:
            # A host callback binds to the object itself, so equal contents are not enough.
            if is_mutable := cls.__hash__ in (None, object.__hash__):
                yield id(value)
            # For example a pool of simulators.
            is_resource = _get_package(cls.__module__) == _PACKAGE and not is_dataclass(cls)
            if is_mutable and (is_resource or self.scope is _Scope.CALLBACK):
                return
        if isinstance(value, np.ndarray):
            if self.scope is _Scope.TRACE:
                _discard_stale_conversion(value)
            yield (value.shape, *value.flat) if value.dtype.hasobject else describe_array(value)
        elif self.scope is not _Scope.FILE:
            yield from _list_referents(value)
        elif isinstance(value, Mapping | list | Set | deque):
            yield from value.items() if isinstance(value, Mapping) else value
        elif is_dataclass(value):
            yield from self._remove_outputs(_list_fields(value))
        elif cls is types.SimpleNamespace or self._is_user_module(cls.__module__):
            names = *getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())
            yield from self._remove_outputs((name, getattr(value, name, None)) for name in names)
        else:
            yield _get_portable_state(value)


def _list_fields(value: Any) -> list[tuple[str, Any]]:
    """The constructor arguments of a dataclass, without the `parent` of a linen module."""
    names = [each.name for each in fields(value) if each.init]
    if isinstance(value, nn.Module):
        names.remove("parent")
    return [(name, getattr(value, name)) for name in names]


def _list_referents(value: Any) -> list[Any]:
    """Every object to which an instance refers."""
    if _get_package(type(value).__module__) == "jaxlib" and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]  # A jitted function, whose other attributes are caches.
    attributes = getattr(value, "__dict__", {})
    # The collector omits names, and has either the values of `attributes` or the dict itself.
    known = {id(each) for each in (type(value), attributes, *attributes.values())}
    referents = [each for each in gc.get_referents(value) if id(each) not in known]
    keys = value if isinstance(value, dict) else ()
    return [*attributes.items(), *keys, *referents] or [repr(value)]


def _get_portable_state(value: Any) -> Any:
    """The state of an instance of a library's class, as far as it is independent of the process."""
    for name in ("__wrapped__", "fget", "func", "settings"):
        if hasattr(value, name):
            return getattr(value, name)
    if not jax.tree_util.all_leaves([value]):
        return jax.tree.leaves(value)
    return getattr(value, "__name__", None) if "0x" in repr(value) else repr(value)


def _is_impure(summary: CodeSummary) -> bool:
    has_impure_name = any(name.lstrip(".") in _IMPURE_NAMES for name in summary.loaded)
    return has_impure_name or not all(name in sys.modules for name in summary.imports)


def _is_native(namespace: Any) -> bool:
    members = vars(namespace)
    is_extension = str(members.get("__file__")).endswith((".so", ".pyd"))
    return is_extension or any(isinstance(x, types.MethodDescriptorType) for x in members.values())


def _is_user_member(name: str, member: Any) -> bool:
    """Whether a member of a class or module is not metadata that Python or a decorator adds."""
    if name.startswith("__") and name.endswith("__"):
        code = getattr(getattr(member, "__wrapped__", member), "__code__", None)
        is_generated = code is None or code.co_qualname.startswith("__create_fn__")
        return not is_generated and "annotate" not in name
    return name not in ("_abc_impl", "_parent_ref")


def _discard_stale_conversion(array: np.ndarray) -> None:
    """JAX caches the 32-bit copy of a 64-bit array by identity, while any trace refers to it."""
    if array.dtype not in (np.int64, np.uint64, np.float64, np.complex128):
        return
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):
        converted = np.asarray(jax.device_put(array))
        if converted.tobytes() != array.astype(converted.dtype).tobytes():
            jax.clear_caches()


def _get_static_parts(tree: PyTree) -> tuple[Any, ...]:
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, *(leaf for leaf in leaves if not isinstance(leaf, _DYNAMIC_LEAF_TYPES))


def contains_user_code(tree: PyTree, cache: dict[Any, bool] | None = None) -> bool:
    """Whether `tree` has a class or a function from outside this library and its dependencies.

    Args:
        cache: Earlier results. It refers to the static parts of trees, and so keeps them alive.
    """
    static_parts, cache = _get_static_parts(tree), {} if cache is None else cache
    if static_parts not in cache:
        walker = _Walker(_Scope.TRACE)
        walker.hash_root(static_parts)
        cache[static_parts] = walker.has_user_code
    return cache[static_parts]


def take_snapshot(tree: PyTree) -> str:
    """A digest of the state that the code in `tree` can read, apart from the array leaves."""
    return _Walker(_Scope.TRACE).hash_root(_get_static_parts(tree))


def describe_callback(callback: Any) -> str:
    """A digest of a host callback's code, and of the objects to which it is bound."""
    return _Walker(_Scope.CALLBACK).hash_root(callback)


def hash_code(value: Any) -> str:
    """A digest of a function, class or instance and what it reads, for comparison with a file."""
    return _Walker(_Scope.FILE).hash_root(value)
