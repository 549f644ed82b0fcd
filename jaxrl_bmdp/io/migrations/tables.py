"""The types in which the conversions from earlier format versions are written."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxrl_bmdp.io.nodes import Node
from jaxrl_bmdp.io.settings import get_field_prefix

type ClassTable = dict[str, str | Callable[[dict[str, Any]], Any]]
"""Maps a stored class name to a tag, or to a function from converted fields to a node tree."""

type CheckpointTable = dict[str, Callable[[SavedCheckpoint], Any]]
"""Maps an algorithm's stored class name to a function that returns the current state."""


@dataclasses.dataclass(frozen=True)
class FieldRenaming:
    """A `ClassTable` entry that also applies to checkpoint settings. See `rename_fields`."""

    tag: str
    new_names: dict[str, str | None]

    def __call__(self, fields: dict[str, Any]) -> Node:
        pairs = ((self.new_names.get(name, name), value) for name, value in fields.items())
        return Node(self.tag, {name: value for name, value in pairs if name is not None})


def rename_fields(tag: str, /, **new_names: str | None) -> FieldRenaming:
    """Converts a class to `tag`, with `old_name="new_name"`. A field mapped to None is dropped."""
    return FieldRenaming(tag, new_names)


class IncompatibleStateError(ValueError):
    """A checkpoint's arrays do not match the algorithm's state."""


def _select_subtree(settings: dict[str, str], name: str) -> dict[str, str]:
    return {key: each for key, each in settings.items() if f"{key}.".startswith(f"{name}.")}


@dataclasses.dataclass
class SavedCheckpoint:
    """The contents of a checkpoint file, and the run that resumes from it.

    Attributes:
        settings: The saved descriptions by dotted name. They are compared after the conversion.
        state: The saved state as a node tree. In version 1, the list of its leaves.
        current_settings: The descriptions of the resuming run's settings.
        initial_state: The result of `algorithm.init`.
    """

    settings: dict[str, str]
    state: Any
    current_settings: dict[str, str]
    initial_state: Any
    algorithm: Any
    env: Any

    def rename_setting(self, old_name: str, new_name: str) -> None:
        """Renames a setting and those nested in it."""
        moved = {key: self.settings.pop(key) for key in _select_subtree(self.settings, old_name)}
        self.settings |= {new_name + key[len(old_name) :]: value for key, value in moved.items()}

    def drop_setting(self, name: str) -> None:
        """Excludes a setting, and those nested in it, from the comparison."""
        for key in _select_subtree(self.settings, name):
            del self.settings[key]
        self.settings |= _select_subtree(self.current_settings, name)

    def rename_fields(self, name: str, renaming: FieldRenaming) -> None:
        """Applies `renaming` to the setting `name`, which is a dataclass, and to its fields."""
        self.settings[name] = renaming.tag
        prefix = get_field_prefix(name)
        # Two phases, because a new name may be another field's old name.
        for old_name in renaming.new_names:
            self.rename_setting(prefix + old_name, f"{prefix}~{old_name}")
        for old_name, new_name in renaming.new_names.items():
            if new_name is None:
                self.drop_setting(f"{prefix}~{old_name}")
            else:
                self.rename_setting(f"{prefix}~{old_name}", prefix + new_name)

    def unflatten(self, arrays: Sequence[Any]) -> Any:
        """Returns `initial_state` with `arrays` as its leaves, whose types must match."""
        leaves, structure = jax.tree.flatten_with_path(self.initial_state)
        for (path, leaf), array in zip(leaves, arrays, strict=False):
            if (array.shape, array.dtype) != (leaf.shape, leaf.dtype):
                raise IncompatibleStateError(
                    f"state{jax.tree_util.keystr(path)} is {array.dtype}{list(array.shape)}, "
                    f"but {leaf.dtype}{list(leaf.shape)} is expected"
                )
        if len(arrays) != len(leaves):
            raise IncompatibleStateError(
                f"the state has {len(arrays)} arrays, but {len(leaves)} are expected"
            )
        return jax.tree.unflatten(structure, arrays)
