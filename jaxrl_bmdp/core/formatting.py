"""Readable reprs: sizes and shapes in place of the contents of arrays."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp.core.status import Status

_SIZE_NAMES = ("horizon", "num_states", "num_actions")


def _is_concrete(value: Any) -> bool:
    return isinstance(value, Array | np.ndarray | np.generic) and not is_traced(value)


def _format_sizes(value: Any) -> list[str]:
    try:
        return [f"{name}={getattr(value, name)}" for name in _SIZE_NAMES if hasattr(value, name)]
    except IndexError:  # A size is read from a shape, and the leaves were mapped to scalars.
        return []


def format_value(value: Any) -> str:
    """`value` in one short line.

    >>> format_value(np.float32(0.25)), format_value(np.zeros((100, 3), np.int32))
    ('0.25', 'int32[100, 3]')
    """
    if isinstance(value, Status) and _is_concrete(value.code):
        return repr(value.message)
    if _is_concrete(value) and value.shape == () and isinstance(value.dtype, np.dtype):
        return f"{value.item():.6g}" if value.dtype.kind == "f" else repr(value.item())
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return f"{type(value).__name__}({', '.join(_format_sizes(value) or names)})"
    return repr(value)


def format_fields(value: Any) -> str:
    """A dataclass, with one `format_value` line for each field."""
    names = (field.name for field in dataclasses.fields(value))
    lines = "".join(f"    {name}={format_value(getattr(value, name))},\n" for name in names)
    return f"{type(value).__name__}(\n{lines})"
