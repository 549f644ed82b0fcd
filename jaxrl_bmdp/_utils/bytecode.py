"""Finds the names that a function's bytecode reads and modifies."""

import dis
import functools
import hashlib
import types
from collections.abc import Iterator
from typing import NamedTuple

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_VARIABLE_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF"}
_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "STORE_ATTR"}


class CodeSummary(NamedTuple):
    """A code object, with those nested in it. The name of an attribute starts with a dot.

    Attributes:
        digest: A hash of the instructions, which is equal across processes.
        loaded: The nonlocal variables and the attributes that it loads.
        read: Those that it loads other than to modify them, as in `log.append(x)` or `n[0] += 1`.
    """

    digest: str
    loaded: set[str]
    read: set[str]
    imports: list[str]


def _list_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    for each in dis.get_instructions(code):
        if isinstance(each.argval, types.CodeType):
            yield from _list_instructions(each.argval)
        elif isinstance(each.argval, frozenset):
            yield each._replace(argval=sorted(map(repr, each.argval)))
        else:
            yield each


@functools.lru_cache(maxsize=4096)
def summarize_code(code: types.CodeType) -> CodeSummary:
    """A load belongs to a modification if both start at the same source position."""
    loads, modifications, imports, digest = set(), set(), [], hashlib.sha256()
    for each in _list_instructions(code):
        digest.update(repr((each.opname, each.arg, each.argval)).encode())
        start = each.positions and (each.positions.lineno, each.positions.col_offset)
        if each.opname in _VARIABLE_LOADS or each.opname in _ATTRIBUTE_LOADS:
            loads.add(("." * (each.opname in _ATTRIBUTE_LOADS) + each.argval, start))
        if each.opname in _STORES or (each.opname == "LOAD_ATTR" and each.argval == "append"):
            modifications.add(start)
        if each.opname == "IMPORT_NAME":
            imports.append(each.argval)
    read = {name for name, start in loads if start not in modifications}
    return CodeSummary(digest.hexdigest(), {name for name, _ in loads}, read, imports)
