"""Stable tags and field names for stored classes, so that renaming in Python changes no file."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn

_CLASSES: dict[str, type] = {}
_TAGS: dict[type, str] = {}
_STORED_NAMES: dict[type, Mapping[str, str]] = {}


def stored[T: type](tag: str, /, **stored_names: str) -> Callable[[T], T]:
    """Registers a dataclass under `tag`, the name by which files refer to it.

    Subclasses inherit `stored_names`, but need tags of their own.

    Args:
        stored_names: `python_name="stored_name"` for each field whose two names differ.
    """

    def register(cls: T) -> T:
        previous = _CLASSES.get(tag, cls)
        # Reloading a module defines its classes again.
        if (previous.__module__, previous.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"tag {tag!r} is already registered for {previous.__qualname__}")
        if unknown := stored_names.keys() - get_field_names(cls).keys():
            raise ValueError(f"{cls.__qualname__} has no field {min(unknown)!r}")
        _CLASSES[tag], _TAGS[cls], _STORED_NAMES[cls] = cls, tag, stored_names
        return cls

    return register


def get_tag(cls: type) -> str | None:
    """Returns the tag of exactly `cls`, or None if it has none."""
    return _TAGS.get(cls)


def get_stored_classes() -> Mapping[str, type]:
    """Returns the registered classes by tag. A file can instantiate no others."""
    return _CLASSES


def get_field_names(cls: type) -> dict[str, str]:
    """Maps each constructor argument of a dataclass to its stored name.

    The `parent` of a linen module is excluded.
    """
    names = {field.name: field.name for field in dataclasses.fields(cls) if field.init}
    if issubclass(cls, nn.Module):
        del names["parent"]
    for base in reversed(cls.__mro__):
        names |= _STORED_NAMES.get(base, {})
    return names


def get_stored_fields(value: Any) -> dict[str, Any]:
    """Returns the constructor arguments of a dataclass instance, by stored name."""
    names = get_field_names(type(value))
    return {stored_name: getattr(value, name) for name, stored_name in names.items()}
