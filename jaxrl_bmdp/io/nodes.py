"""The intermediate form between Python objects and a file's JSON, on which migrations operate.

A node tree consists of scalars, arrays, dtypes, built-in containers, `Node` and `ForeignNode`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax.core import FrozenDict
from jax import Array

from jaxrl_bmdp.io.fingerprints import describe_value
from jaxrl_bmdp.io.tags import get_field_names, get_stored_classes, get_stored_fields, get_tag

type _Path = tuple[Any, ...]
type _Constructor = Callable[[list[Any]], Any]

_SEQUENCES = {"tuple": tuple, "list": list}
_MAPPINGS = {"dict": dict, "FrozenDict": FrozenDict}


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An instance of the class registered under `tag`, with its fields by stored name."""

    tag: str
    fields: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class ForeignNode:
    """An object of an unregistered class: its description, and its children if it is a pytree."""

    description: str
    children: list[Any]


class UnresolvedNodeError(ValueError):
    """A node's class is not registered, or its foreign object was not supplied."""


def _is_array(value: Any) -> bool:
    return isinstance(value, Array | np.ndarray | np.generic)


def _is_leaf(value: Any) -> bool:
    if isinstance(value, jax.ShapeDtypeStruct):
        return isinstance(value.dtype, np.dtype)
    is_scalar = value is None or type(value) in (bool, int, float, str)
    return is_scalar or _is_array(value) or isinstance(value, np.dtype)


def _map_container(function: Callable[[Any, _Path], Any], value: Any, path: _Path) -> Any:
    """Applies `function` to the items of a built-in container; returns None for other values."""
    cls = type(value)
    if cls in _SEQUENCES.values():
        return cls(function(item, (*path, index)) for index, item in enumerate(value))
    if cls in _MAPPINGS.values():
        return cls({function(k, path): function(v, (*path, repr(k))) for k, v in value.items()})
    return None


def _split_foreign(value: Any) -> tuple[str, list[Any], _Constructor]:
    """Returns a foreign object's description, its pytree children and its constructor."""
    structure: Any
    children, structure = jax.tree.flatten(value, is_leaf=lambda node: node is not value)
    if structure.node_data() is None or not children:
        return describe_value(value), [], lambda _: value
    description = f"{type(value).__name__} pytree {describe_value(structure.node_data()[1])}"
    return description, children, structure.unflatten


def decompose(value: Any) -> tuple[Any, dict[str, dict[_Path, _Constructor]]]:
    """Returns the node tree of `value`, and its foreign constructors by description and path."""
    constructors: dict[str, dict[_Path, _Constructor]] = {}

    def visit(value: Any, path: _Path) -> Any:
        if _is_leaf(value):
            return value
        if (container := _map_container(visit, value, path)) is not None:
            return container
        if tag := get_tag(type(value)):
            return Node(tag, _map_container(visit, get_stored_fields(value), path))
        description, children, construct = _split_foreign(value)
        constructors.setdefault(description, {})[path] = construct
        return ForeignNode(description, _map_container(visit, children, path))

    return visit(value, ()), constructors


def build(tree: Any, like: Any = None) -> Any:
    """Instantiates a node tree, with foreign objects from `like`.

    Of several foreign objects with one description, that at the same path is preferred.
    """
    _, constructors = decompose(like)
    classes = get_stored_classes()

    def visit(node: Any, path: _Path) -> Any:
        match node:
            case Node(tag, fields) if tag in classes:
                names = {stored: name for name, stored in get_field_names(classes[tag]).items()}
                values = _map_container(visit, fields, path)
                return classes[tag](**{names.get(key, key): each for key, each in values.items()})
            case Node(tag):
                raise UnresolvedNodeError(
                    f"it contains the class {tag}, which this release does not have; "
                    "load it with the release that saved it"
                )
            case ForeignNode(description, children) if description in constructors:
                by_path = constructors[description]
                construct = by_path.get(path) or next(reversed(by_path.values()))
                return construct(_map_container(visit, children, path))
            case ForeignNode(description):
                supplied = ", ".join(constructors) or "no object of your own"
                raise UnresolvedNodeError(
                    f"it contains your own {description}, and files store no code; pass it, or a "
                    "result made with it, as load(path, like=...)"
                    + ("" if like is None else f". The like argument contains {supplied}")
                )
        container = _map_container(visit, node, path)
        return node if container is None else container

    return visit(tree, ())


def map_nodes(make_node: Callable[[str, dict[str, Any]], Any], tree: Any) -> Any:
    """Replaces each `Node` by `make_node(tag, fields)`, children before parents."""

    def visit(node: Any, path: _Path) -> Any:
        match node:
            case Node(tag, fields):
                return make_node(tag, _map_container(visit, fields, path))
            case ForeignNode(description, children):
                return ForeignNode(description, _map_container(visit, children, path))
        container = _map_container(visit, node, path)
        return node if container is None else container

    return visit(tree, ())


def encode_json(tree: Any) -> tuple[Any, list[Any]]:
    """Returns a node tree as JSON, and the arrays to which the JSON refers by index."""
    arrays: list[Any] = []

    def encode(node: Any) -> Any:
        if _is_array(node):
            arrays.append(node)
            return {"array": len(arrays) - 1}
        match node:
            case np.dtype():
                return {"dtype": node.name}
            case jax.ShapeDtypeStruct():
                return {"shape": node.shape, "dtype": node.dtype.name}
            case tuple() | list():
                return {"sequence": type(node).__name__, "items": [encode(each) for each in node]}
            case dict() | FrozenDict():
                pairs = [[encode(key), encode(each)] for key, each in node.items()]
                return {"mapping": type(node).__name__, "items": pairs}
            case Node(tag, fields):
                return {"class": tag, "fields": {key: encode(each) for key, each in fields.items()}}
            case ForeignNode(description, children):
                return {"foreign": description, "items": [encode(each) for each in children]}
        return node

    return encode(tree), arrays


def decode_json(contents: Any, arrays: Sequence[Array]) -> Any:
    """Inverts `encode_json`."""

    def decode(entry: Any) -> Any:
        match entry:
            case None | bool() | int() | float() | str():
                return entry
            case {"array": index}:
                return arrays[index]
            case {"shape": shape, "dtype": dtype}:
                return jax.ShapeDtypeStruct(tuple(shape), np.dtype(dtype))
            case {"dtype": dtype}:
                return np.dtype(dtype)
            case {"sequence": name, "items": items}:
                return _SEQUENCES[name](map(decode, items))
            case {"mapping": name, "items": items}:
                return _MAPPINGS[name]({decode(key): decode(each) for key, each in items})
            case {"class": tag, "fields": fields}:
                return Node(tag, {key: decode(each) for key, each in fields.items()})
            case {"foreign": description, "items": items}:
                return ForeignNode(description, [decode(each) for each in items])
        raise ValueError(f"unknown manifest entry {entry!r}")

    return decode(contents)
