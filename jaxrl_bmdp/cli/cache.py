"""Configures JAX's persistent compilation cache, because compilation dominates a short run."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import platformdirs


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


def _prepare_directory(path: str) -> Path | None:
    """Creates and resolves the cache directory. Returns None if it is unusable or unsafe."""
    try:
        directory = (Path.from_uri(path) if path.startswith("file://") else Path(path)).resolve()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # JAX executes the machine code in a cache entry.
        if is_private_directory(directory):
            return directory if os.access(directory, os.W_OK) else None
    except OSError, ValueError:
        return None
    print(f"jaxrl-bmdp: not caching, because other users can modify {directory}", file=sys.stderr)
    return None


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
    path = path or platformdirs.user_cache_dir("jaxrl-bmdp", appauthor=False)
    # Remote storage has its own access control.
    if enabled and "://" in path and not path.startswith("file://"):
        return contextlib.nullcontext()
    directory = _prepare_directory(path) if enabled else None
    if directory is None:
        return _disable_cache()
    jax.config.update("jax_compilation_cache_dir", str(directory))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return contextlib.nullcontext()
