"""Converts results and checkpoints of format version 1 to the current types.

Version 1 identifies a class by its signature (its Python name and sorted field names), and stores
a checkpoint's state by position. Each package's conversions are in the module of the same name.
"""

import re
from typing import Any

from jaxrl_bmdp.io.migrations import block, core, etc, pomdp, solve
from jaxrl_bmdp.io.migrations.tables import FieldRenaming, Version1Checkpoint
from jaxrl_bmdp.io.nodes import Node
from jaxrl_bmdp.io.tags import get_stored_classes

CLASSES = core.CLASSES | block.CLASSES | pomdp.CLASSES | etc.CLASSES | solve.CLASSES
CHECKPOINTS = block.CHECKPOINTS | etc.CHECKPOINTS | solve.CHECKPOINTS


def convert_node(signature: str, fields: dict[str, Any]) -> Any:
    """Returns the node tree of a version-1 instance whose `fields` are already converted."""
    entry = CLASSES.get(signature, signature)
    return Node(entry, fields) if isinstance(entry, str) else entry(fields)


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


def _convert_settings(checkpoint: Version1Checkpoint, name: str) -> None:
    """Applies `CLASSES` to the class and field names of the setting `name` and those below it."""
    prefix = "" if name == "algorithm" else f"{name}."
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
        checkpoint.settings[name] = entry.tag
        renamed = {old: entry.new_names.get(old, old) for old in field_names}
        # Two phases, because a new name may be another field's old name.
        for old_name in field_names:
            checkpoint.rename_setting(prefix + old_name, f"{prefix}~{old_name}")
        for old_name, new_name in renamed.items():
            if new_name is None:
                checkpoint.drop_setting(f"{prefix}~{old_name}")
            else:
                checkpoint.rename_setting(f"{prefix}~{old_name}", prefix + new_name)
        field_names = [new_name for new_name in renamed.values() if new_name is not None]
    else:
        # A restructured class has no single tag, so only its fields are compared.
        del checkpoint.settings[name]
    for field_name in field_names:
        _convert_settings(checkpoint, prefix + field_name)


def convert_checkpoint(checkpoint: Version1Checkpoint) -> Any:
    """Returns the current state for `checkpoint`, and converts its settings in place."""
    convert = CHECKPOINTS.get(checkpoint.settings["algorithm"])
    _convert_settings(checkpoint, "algorithm")
    return convert(checkpoint) if convert else checkpoint.unflatten(checkpoint.arrays)
