"""Converts results and checkpoints of earlier format versions to the current types.

Version 1 identifies a class by its signature (its Python name and sorted field names), and stores
a checkpoint's state by position. `CLASSES` converts it to a node tree of version 2, which
`VERSION_2_CLASSES` converts by tag. Each package's tables are in the module of the same name.
"""

import functools
import re
from typing import Any

from jax import Array

from jaxrl_bmdp.io.migrations import block, core, etc, pomdp, solve
from jaxrl_bmdp.io.migrations.tables import ClassTable, FieldRenaming, SavedCheckpoint
from jaxrl_bmdp.io.nodes import Node, build, decode_json, map_nodes
from jaxrl_bmdp.io.settings import get_field_prefix
from jaxrl_bmdp.io.tags import get_stored_classes

CLASSES = core.CLASSES | block.CLASSES | pomdp.CLASSES | etc.CLASSES | solve.CLASSES
CHECKPOINTS = block.CHECKPOINTS | etc.CHECKPOINTS | solve.CHECKPOINTS
VERSION_2_CLASSES = pomdp.VERSION_2_CLASSES | etc.VERSION_2_CLASSES | solve.VERSION_2_CLASSES
VERSION_2_CHECKPOINTS = (
    pomdp.VERSION_2_CHECKPOINTS | etc.VERSION_2_CHECKPOINTS | solve.VERSION_2_CHECKPOINTS
)


def _convert_node(table: ClassTable, name: str, fields: dict[str, Any]) -> Any:
    entry = table.get(name, name)
    return Node(entry, fields) if isinstance(entry, str) else entry(fields)


def decode_tree(version: int, contents: Any, arrays: list[Array]) -> Any:
    """Returns the current node tree of JSON `contents` in the format `version`."""
    tree = decode_json(contents, arrays)
    for table in (CLASSES, VERSION_2_CLASSES)[version - 1 :]:
        tree = map_nodes(functools.partial(_convert_node, table), tree)
    return tree


def decode_checkpoint(version: int, contents: Any, arrays: list[Array]) -> tuple[Any, Any]:
    """Returns the `settings` and the `state` of a `SavedCheckpoint`."""
    if version == 1:
        return dict(contents), arrays
    return dict(contents["settings"]), decode_tree(version, contents["state"], arrays)


def restore_state(version: int, checkpoint: SavedCheckpoint) -> Any:
    """Returns the current state for `checkpoint`, and converts its settings in place."""
    convert = None
    if version <= 2:
        table = CHECKPOINTS if version == 1 else VERSION_2_CHECKPOINTS
        convert = table.get(checkpoint.settings["algorithm"])
        if version == 1:
            _convert_version_1_settings(checkpoint, "algorithm")
        _convert_version_2_settings(checkpoint)
    if convert is not None:
        return convert(checkpoint)
    if version == 1:
        return checkpoint.unflatten(checkpoint.state)
    return build(checkpoint.state, like=checkpoint.initial_state)


def _convert_version_2_settings(checkpoint: SavedCheckpoint) -> None:
    """Applies each `FieldRenaming`, to nested settings first so that their names stay valid."""
    for name in sorted(
        checkpoint.settings, reverse=True, key=lambda key: len(get_field_prefix(key))
    ):
        entry = VERSION_2_CLASSES.get(checkpoint.settings.get(name, ""))
        if isinstance(entry, FieldRenaming):
            checkpoint.rename_fields(name, entry)


def _find_entry(class_name: str, field_names: set[str]) -> Any:
    """Returns the `CLASSES` entry with this name and fields among `field_names`, or None."""
    for signature, entry in CLASSES.items():
        name, *fields = re.findall(r"\w+", signature)
        if name == class_name and field_names.issuperset(fields):
            return FieldRenaming(entry, {}) if isinstance(entry, str) else entry
    return None


def _convert_description(description: str) -> str:
    """Replaces the class names in the description of a container by their tags."""
    field_names = set(re.findall(r"(\w+)=", description))

    def get_replacement(match: re.Match[str]) -> str:
        return getattr(_find_entry(match[0], field_names), "tag", match[0])

    return re.sub(r"\w+(?=\()", get_replacement, description)


def _convert_version_1_settings(checkpoint: SavedCheckpoint, name: str) -> None:
    """Applies `CLASSES` to the class and field names of the setting `name` and those below it."""
    prefix = get_field_prefix(name)
    below = (key.removeprefix(prefix) for key in checkpoint.settings if key.startswith(prefix))
    field_names = [key for key in below if "." not in key and prefix + key != name]
    description = checkpoint.settings[name]
    entry = _find_entry(description, set(field_names))
    current_tag = checkpoint.current_settings.get(name, "")
    current_class = get_stored_classes().get(current_tag)
    if entry is None and current_class is not None and current_class.__name__ == description:
        # Version 1 gave no signature to plain dataclasses, such as the oracles.
        checkpoint.settings[name] = current_tag
    elif entry is None:
        checkpoint.settings[name] = _convert_description(description)
    elif isinstance(entry, FieldRenaming):
        checkpoint.rename_fields(name, entry)
        new_names = (entry.new_names.get(old_name, old_name) for old_name in field_names)
        field_names = [new_name for new_name in new_names if new_name is not None]
    else:
        # A restructured class has no single tag, so only its fields are compared.
        del checkpoint.settings[name]
    for field_name in field_names:
        _convert_version_1_settings(checkpoint, prefix + field_name)
