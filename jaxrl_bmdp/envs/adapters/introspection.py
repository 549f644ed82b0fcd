"""The objects that a simulator holds, and the memory that they take."""

import gc
import mmap
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

_MEMORY_STATISTICS = Path("/proc/self/statm")


def find_referenced_objects(roots: Iterable[Any]) -> dict[int, Any]:
    """`roots` and all that they refer to, by `id`, except classes, modules and global variables."""
    objects: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) in objects or isinstance(value, type | types.ModuleType):
            continue
        objects[id(value)] = value
        if isinstance(value, types.FunctionType):
            pending += [value.__closure__, value.__defaults__]
        elif isinstance(value, np.ndarray):
            pending += [value.base, *(value.flat if value.dtype == object else ())]
        else:
            pending += gc.get_referents(value)
    return objects


def count_unshared_bytes(value: Any, other: Any) -> int:
    """The size of the Python objects and NumPy arrays that `value` holds and `other` does not."""
    objects, shared = find_referenced_objects([value]), find_referenced_objects([other])
    return sum(sys.getsizeof(objects[key], 0) for key in objects.keys() - shared.keys())


def read_resident_bytes() -> int:
    """The resident memory of this process, which includes native allocations; 0 outside Linux."""
    if not _MEMORY_STATISTICS.exists():
        return 0
    return int(_MEMORY_STATISTICS.read_text().split()[1]) * mmap.PAGESIZE
