"""The limits of the machine's memory, and the refusal of a run that cannot fit in it."""

import contextlib
import gc
import itertools
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp._utils.trees import PyTree

_WORD_BYTES = 4
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_MOUNT = Path("/sys/fs/cgroup")
_CGROUP_LIMIT_FILES = "memory.max", "memory.high", "memory.limit_in_bytes", "memory.stat"
# In version 1, `memory.stat` has the least limit of all ancestors, even of those not mounted.
_CGROUP_LIMIT = re.compile(r"^(?:hierarchical_memory_limit )?(\d+)$", re.MULTILINE)
_MEMORY_MAPS, _MAX_MEMORY_MAPS = Path("/proc/self/maps"), 25_000


def _read_cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's cgroups and of their ancestors, in versions 1 and 2."""
    try:
        lines = _CGROUP_MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, names = _CGROUP_MOUNT / controllers, Path(path).parts[1:]
        # A container mounts an ancestor of the group, whose path is then a suffix of `path`.
        while names and not os.path.isdir(mount.joinpath(*names)):
            names = names[1:]
        for depth, file_name in itertools.product(range(len(names) + 1), _CGROUP_LIMIT_FILES):
            # A missing file, or the value "max", means no limit.
            with contextlib.suppress(OSError):
                text = mount.joinpath(*names[:depth], file_name).read_text()
                yield from map(int, _CGROUP_LIMIT.findall(text))


def get_host_capacity() -> float:
    """The least of the physical memory, the cgroup limits and the rlimits, in bytes."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_read_cgroup_limits()]
    limits += [resource.getrlimit(name)[0] for name in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(limit for limit in limits if limit != resource.RLIM_INFINITY)


def get_device_capacity() -> float:
    """The bytes of memory on the default device, or infinity where they cannot be read."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return get_host_capacity()
    return (device.memory_stats() or {}).get("bytes_limit", math.inf)


def release_memory_maps() -> None:
    """Frees all compiled programs if there are many.

    Each compiled kernel takes memory maps, and XLA crashes at Linux's usual limit of 65,530.
    """
    if _MEMORY_MAPS.exists() and _MEMORY_MAPS.read_bytes().count(b"\n") > _MAX_MEMORY_MAPS:
        jax.clear_caches()
        gc.collect()


def count_words(tree: PyTree) -> float:
    """The size of the arrays or shape structs of `tree`, in 4-byte words."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree)) / _WORD_BYTES


def check_memory(word_count: float, advice: str, *inputs: PyTree) -> None:
    """Raises `ValueError`, ending in `advice`, if `word_count` 4-byte words do not fit.

    Args:
        inputs: The arguments of the computation. Each `vmap` over any of them multiplies the size.
    """
    _check_batch(word_count, advice, inputs, batch_size=1)


def _check_batch(word_count: float, advice: str, inputs: PyTree, batch_size: int) -> None:
    # A batch may be sharded over accelerators, whereas CPU devices share one memory.
    device_count = 1 if jax.default_backend() == "cpu" else min(batch_size, jax.device_count())
    required, available = (
        _WORD_BYTES * word_count * batch_size,
        get_device_capacity() * max(device_count, 1),
    )
    if required > available:
        batch_advice = f"map over fewer than {batch_size:,} inputs, or " if batch_size > 1 else ""
        raise ValueError(
            f"this run needs about {required / 1e9:,.1f} GB of memory, "
            f"but {available / 1e9:,.1f} GB is available; {batch_advice}{advice}"
        )
    if tracers := [leaf for leaf in jax.tree.leaves(inputs) if is_traced(leaf)]:
        # An operation with no output, whose batching rule is told the size of each `vmap`.
        observe = jax.custom_batching.custom_vmap(lambda tracers: ())

        @observe.def_vmap
        def check_vmap(axis_size: int, _: PyTree, tracers: PyTree) -> tuple[PyTree, PyTree]:
            _check_batch(word_count, advice, tracers, batch_size * axis_size)
            return (), ()

        observe(jax.lax.stop_gradient(tracers))
