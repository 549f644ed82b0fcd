"""Stores the state of a run in a file, and resumes from it only under the same settings."""

import os
import time
import warnings
from typing import Any

import jax
from jax import Array

from jaxrl_bmdp.io import archive, migrations, nodes
from jaxrl_bmdp.io.migrations.tables import IncompatibleStateError, SavedCheckpoint
from jaxrl_bmdp.io.settings import (
    SOFTWARE,
    describe_defaults,
    describe_settings,
    get_portable_settings,
)

_WORK_TO_WRITE_RATIO = 10
"""The next write is due after this multiple of the previous write's duration."""


class Checkpoint[S]:
    """The checkpoint file of one run. All processes read it, and process 0 writes it."""

    def __init__(self, path: archive.PathLike, algorithm: Any, key: Array, env: Any) -> None:
        self._path, self._algorithm, self._env = path, algorithm, env
        self._settings = describe_settings(algorithm, key, env)
        self._written_state: S | None = None
        self._next_write_time = 0.0

    def resume(self, initial_state: S) -> S:
        """Returns the state in the file. If there is no file, creates it with `initial_state`."""
        if jax.process_index() == 0:
            archive.remove_partial_files(self._path)
        if not os.path.exists(self._path):
            self.write(initial_state)
            return initial_state
        self._written_state = state = self._read_state(initial_state)
        return state

    def _read_state(self, initial_state: S) -> S:
        version, contents, arrays = archive.read_archive(self._path, "checkpoint")
        with archive.report_corruption(self._path):
            settings, tree = migrations.decode_checkpoint(version, contents, arrays)
        saved = SavedCheckpoint(
            settings, tree, self._settings, initial_state, self._algorithm, self._env
        )
        is_upgraded = settings.get(SOFTWARE) != self._settings[SOFTWARE]
        specific = nodes.UnresolvedNodeError, IncompatibleStateError
        try:
            with archive.report_corruption(self._path, specific):
                state = migrations.restore_state(version, saved)
        finally:
            # A changed setting explains a failed conversion, so its error takes precedence.
            if is_upgraded:
                self._check_portable_settings(saved.settings)
            else:
                self._check_settings(saved.settings, self._settings)
        if is_upgraded:
            self._warn_of_upgrade()
        return state

    def _check_portable_settings(self, saved: dict[str, str]) -> None:
        """Compares without code hashes. A setting that `saved` lacks must have its default."""
        defaults = describe_defaults(self._algorithm)
        saved = {name: defaults[name] for name in defaults if name in self._settings} | saved
        saved, current = get_portable_settings(saved), get_portable_settings(self._settings)
        self._check_settings(saved, {name: current[name] for name in current if name in saved})

    def _check_settings(self, saved: dict[str, str], current: dict[str, str]) -> None:
        for name in current | saved:
            if saved.get(name) != current.get(name):
                raise ValueError(
                    f"checkpoint {self._path} was made with other settings: {name} was "
                    f"{saved.get(name)}, and is now {current.get(name)}; "
                    "restore that setting, or pass another path"
                ) from None

    def _warn_of_upgrade(self) -> None:
        warnings.warn(
            f"checkpoint {self._path} was not made with {self._settings[SOFTWARE]}, so its "
            "optimizers, reward functions and the code of env are assumed unchanged",
            stacklevel=2,
        )

    def write_if_due(self, state: S) -> None:
        """Writes `state`, unless that would slow the run by more than a tenth."""
        if time.monotonic() >= self._next_write_time:
            self.write(state)

    def write(self, state: S) -> None:
        """Writes `state`, unless the file already contains it."""
        if state is self._written_state or jax.process_index() != 0:
            return
        jax.block_until_ready(state)
        start_time = time.monotonic()
        self._written_state = state
        tree, arrays = nodes.encode_json(nodes.decompose(state)[0])
        contents = {"settings": self._settings, "state": tree}
        archive.write_archive(self._path, "checkpoint", contents, arrays)
        end_time = time.monotonic()
        self._next_write_time = end_time + _WORK_TO_WRITE_RATIO * (end_time - start_time)
