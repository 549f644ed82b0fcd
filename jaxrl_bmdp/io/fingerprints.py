"""Descriptions of values that are equal across processes, so that files can be matched to them."""

import dataclasses
import enum
import functools
import re
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from jaxrl_bmdp._utils.user_code import describe_array, hash_code, is_library_module
from jaxrl_bmdp.io.tags import get_stored_fields, get_tag

_MAX_DEPTH = 24


def describe_class(cls: type) -> str:
    """Returns the tag or name of a class, and a hash of its members if user code defines it."""
    suffix = "" if is_library_module(cls.__module__) else f"#{hash_code(cls)}"
    return (get_tag(cls) or cls.__name__) + suffix


def describe_value(value: Any, *, with_code: bool = False, depth: int = 0) -> str:
    """Describes `value` by its contents, never by its address.

    Arrays appear as hashes. An instance of an ordinary class appears as the name of the class,
    followed by its `settings` attribute if it has one.

    Args:
        with_code: Whether to append `hash_code` to the names of functions and other objects.

    >>> describe_value({"sizes": (3, 4.5), "activation": np.tanh, "decoder": object()})
    "{'activation': tanh, 'decoder': object, 'sizes': (3, 4.5)}"
    """
    describe = functools.partial(describe_value, with_code=with_code, depth=depth + 1)
    if depth > _MAX_DEPTH:
        return "..."
    if value is None or isinstance(value, bool | int | float | str | bytes | np.dtype):
        return repr(value)
    if isinstance(value, enum.Enum):
        return str(value)
    if isinstance(value, Array | np.ndarray | np.generic):
        return describe_array(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(describe, value))})"
    if isinstance(value, frozenset):
        return f"{{{', '.join(sorted(map(describe, value)))}}}"
    if isinstance(value, Mapping):
        items = sorted(f"{describe(key)}: {describe(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, functools.partial):
        return f"partial{describe((value.func, value.args, value.keywords))}"
    if isinstance(value, types.MethodType):
        return f"{describe(value.__self__)}.{describe(value.__func__)}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (f"{name}={describe(each)}" for name, each in get_stored_fields(value).items())
        class_name = describe_class(type(value)) if with_code else type(value).__name__
        return f"{class_name}({', '.join(fields)})"
    name = getattr(value, "__name__", type(value).__name__)
    if hasattr(value, "settings"):
        return name + describe(value.settings)
    return f"{name}#{hash_code(value)}" if with_code else name


def strip_code_hashes(description: str) -> str:
    """Removes the hashes of code from `description`. Those of arrays, after a `]`, remain."""
    return re.sub(r"(?<!\])#[0-9a-f]{12}", "", description)
