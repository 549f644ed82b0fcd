"""The file format: a zip archive of `manifest.json` and `.npy` arrays."""

import contextlib
import glob
import json
import os
import secrets
import stat
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

FORMAT = "jaxrl-bmdp"
VERSION = 3

type PathLike = str | os.PathLike[str]

_MANIFEST = "manifest.json"


def _resolve_links(path: PathLike) -> Path:
    return Path(os.path.realpath(path))


def _get_replaced_status(target: Path) -> os.stat_result | None:
    """Returns the status of the file at `target`, or None if there is none."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is not a regular file")
    return status


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    """Gives `path` the mode in `status`, and the group and owner if this process may set them."""
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)
    path.chmod(stat.S_IMODE(status.st_mode))


@contextlib.contextmanager
def _open_atomic(path: PathLike) -> Iterator[BinaryIO]:
    """Opens a temporary file that replaces the target of `path` once it is synced to disk."""
    target = _resolve_links(path)
    partial = target.parent / f".{target.name}.{secrets.token_hex(4)}.partial"
    try:
        replaced = _get_replaced_status(target)
        mode = 0o666 if replaced is None else 0o600
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            if replaced is not None:
                _copy_permissions(replaced, partial)
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        reason = f"could not write {path}: {error.strerror or error}; any earlier file is unchanged"
        raise (OSError(error.errno, reason) if error.errno else OSError(reason)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def remove_partial_files(path: PathLike) -> None:
    """Removes the temporary files of processes that were killed while writing `path`."""
    target = _resolve_links(path)
    for partial in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        partial.unlink(missing_ok=True)


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def to_numpy(array: Any) -> np.ndarray:
    """Returns the contents of an array, or the key data of PRNG keys."""
    return np.asarray(jax.random.key_data(array) if _is_key(array) else array)


def _describe_dtype(array: Any) -> dict[str, str]:
    if _is_key(array):
        return {"key": str(jax.random.key_impl(array))}
    return {"dtype": array.dtype.name}


def _restore_dtype(array: np.ndarray, description: dict[str, str]) -> Array:
    if "key" in description:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=description["key"])
    # NumPy stores dtypes that it lacks, such as bfloat16, as raw bytes.
    return jax.device_put(array.view(jnp.dtype(description["dtype"])))


def write_archive(path: PathLike, kind: str, contents: Any, arrays: Sequence[Any]) -> None:
    """Writes JSON `contents` and `arrays` atomically. Equal input gives equal bytes."""
    manifest = {"format": FORMAT, "version": VERSION, "kind": kind, "contents": contents}
    manifest["arrays"] = [_describe_dtype(array) for array in arrays]
    with _open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest))
        for index, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{index}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, to_numpy(array), allow_pickle=False)


@contextlib.contextmanager
def report_corruption(
    path: PathLike, specific: type[Exception] | tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """Converts any exception raised while parsing `path` to a `ValueError` that names the file.

    Args:
        specific: Exception types whose message is the whole cause, and implies no corruption.
    """
    try:
        yield
    except specific as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    except Exception as error:
        raise ValueError(
            f"Cannot read {path}: the archive is truncated, corrupt or not in jaxrl_bmdp format "
            f"({error})"
        ) from error


def read_archive(path: PathLike, kind: str) -> tuple[int, Any, list[Array]]:
    """Returns the format version, contents and arrays. Every member's checksum is verified."""
    with open(path, "rb") as file:
        with report_corruption(path):
            archive = zipfile.ZipFile(file)
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            is_newer = manifest["version"] > VERSION
        if is_newer:
            raise ValueError(
                f"{path} has format version {manifest['version']}, which is newer than the "
                f"{VERSION} that this release reads; upgrade jaxrl-bmdp"
            )
        if manifest.get("kind") != kind:
            raise ValueError(
                f"{path} contains a {manifest.get('kind')}, not a {kind}; "
                "`load` reads results, and a learner's `checkpoint=` reads checkpoints"
            )
        with report_corruption(path):
            if corrupt_member := archive.testzip():
                raise ValueError(f"{corrupt_member} fails its checksum")
            arrays = []
            for index, description in enumerate(manifest["arrays"]):
                with archive.open(f"{index}.npy") as member:
                    array = np.lib.format.read_array(member, allow_pickle=False)
                arrays.append(_restore_dtype(array, description))
            return manifest["version"], manifest["contents"], arrays
