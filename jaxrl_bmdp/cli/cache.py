"""Configures JAX's persistent compilation cache, because compilation dominates a short run."""

import contextlib
import glob
import os
import re
import stat
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import platformdirs

_READ_ERROR = "Error reading persistent compilation cache entry for '([^']+)'"


def is_private_directory(directory: Path) -> bool:
    """Whether no other user can write to the resolved `directory`, or rename it or an ancestor."""
    if os.name != "posix":
        return True
    user_id, metadata = os.geteuid(), directory.stat()
    if metadata.st_uid != user_id or metadata.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return False
    for metadata in map(Path.stat, directory.parents):
        # Systems with one group per user, of the same id, make home directories group-writable.
        is_private_group = metadata.st_gid == os.getegid() == user_id
        mask = stat.S_IWOTH | (0 if is_private_group else stat.S_IWGRP)
        is_shared = metadata.st_mode & mask and not metadata.st_mode & stat.S_ISVTX
        if is_shared or metadata.st_uid not in (user_id, 0):
            return False
    return True


def _prepare_directory(path: str | Path) -> Path | None:
    """Creates and resolves the cache directory. Returns None if it is unusable or unsafe."""
    try:
        directory = Path(path).resolve()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # JAX executes the machine code in a cache entry.
        if is_private_directory(directory):
            return directory if os.access(directory, os.W_OK) else None
    except OSError:
        return None
    print(f"jaxrl-bmdp: not caching, because other users can modify {directory}", file=sys.stderr)
    return None


def _add_checksum(entry: Path) -> None:
    """JAX's Zstandard frames have no checksum, so a flipped bit could run as machine code."""
    # Without Zstandard, JAX uses zlib, which has one.
    with contextlib.suppress(ImportError):
        from compression import zstd

        # Another process may be writing or deleting the entry.
        with contextlib.suppress(OSError, zstd.ZstdError):
            data = zstd.decompress(entry.read_bytes())
            options: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}
            temporary_path = entry.with_name(f"{entry.name}.{os.getpid()}")
            temporary_path.write_bytes(zstd.compress(data, options=options))
            temporary_path.replace(entry)


@contextlib.contextmanager
def _replace_corrupt_entries(directory: Path) -> Iterator[None]:
    """JAX warns of an unreadable entry and recompiles, but never overwrites an existing file.

    The warning names only the function, so all entries of that function are deleted.
    """
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if match := re.match(_READ_ERROR, str(message)):
            for entry in directory.glob(f"{glob.escape(match[1])}-*-cache"):
                entry.unlink(missing_ok=True)
                old_entries.discard(entry)
        else:
            show_warning(message, *args, **kwargs)

    old_entries = set(directory.glob("*-cache"))
    with warnings.catch_warnings():
        warnings.filterwarnings("always", _READ_ERROR)
        warnings.showwarning = handle_warning
        try:
            yield
        finally:
            for entry in set(directory.glob("*-cache")) - old_entries:
                _add_checksum(entry)


@contextlib.contextmanager
def _disable_cache() -> Iterator[None]:
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)


def configure_compilation_cache(enabled: bool) -> contextlib.AbstractContextManager[None]:
    """Sets up the cache, and returns the context to compile in. JAX's own variables come first."""
    path = jax.config.values["jax_compilation_cache_dir"]
    enabled = enabled and jax.config.values["jax_enable_compilation_cache"]
    if enabled and "://" in (path or ""):  # Remote storage has its own access control.
        return contextlib.nullcontext()
    default_path = platformdirs.user_cache_path("jaxrl-bmdp", appauthor=False)
    directory = _prepare_directory(path or default_path) if enabled else None
    if directory is None:
        return _disable_cache()
    jax.config.update("jax_compilation_cache_dir", str(directory))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return _replace_corrupt_entries(directory)
