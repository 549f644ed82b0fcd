"""Several devices: a run splits its episodes, and a sweep its seeds.

The rollout shards its keys along the mesh axis `"episodes"`, and the compiler propagates that
sharding to everything that is computed from them.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp._utils.meshes import call_under_mesh, uncommit_arrays

type Devices = Sequence[jax.Device]

_EPISODES = "episodes"
_traced_mesh = jax.make_user_context(None)
"""The mesh of a `split_episodes` inside `jit` or `vmap`."""


def _make_mesh(devices: Devices, axis: str) -> Mesh:
    valid = isinstance(devices, Sequence) and all(isinstance(d, jax.Device) for d in devices)
    if not (valid and devices):
        raise TypeError(f"devices must be a list such as jax.devices(), but is {devices!r}")
    return Mesh(np.array(devices), (axis,), axis_types=(AxisType.Auto,))


def _set_mesh(mesh: Mesh | None) -> contextlib.AbstractContextManager[Any]:
    try:
        return jax.set_mesh(mesh)
    except ValueError:  # It is not allowed inside a transformation.
        return _traced_mesh(mesh)


def split_episodes(devices: Devices | None) -> contextlib.AbstractContextManager[Any]:
    """A context in which every batch of episodes is split over `devices`, outside or inside `jit`.

    Outside, it is `jax.set_mesh` with one automatic axis, `"episodes"`. With None it does nothing.
    """
    return (
        contextlib.nullcontext() if devices is None else _set_mesh(_make_mesh(devices, _EPISODES))
    )


def _has_episode_axis() -> bool:
    return _EPISODES in jax.sharding.get_abstract_mesh().auto_axes


def shard_episodes(batch: Array) -> Array:
    """Marks the first axis of `batch` as one to split, if episodes are being split."""
    spec = PartitionSpec(_EPISODES)
    if is_traced(batch) and _has_episode_axis():
        return jax.lax.with_sharding_constraint(batch, spec)
    if _traced_mesh.value is not None:
        return jax.lax.with_sharding_constraint(batch, NamedSharding(_traced_mesh.value, spec))
    return batch


def _identity[T](tree: T) -> T:
    return tree


def replicate_tree[T](tree: T) -> T:
    """Gives every device, and so every process, all of `tree`, if episodes are being split."""
    if not _has_episode_axis():
        return tree
    return call_under_mesh(jax.jit(_identity, out_shardings=PartitionSpec()), tree)


def sweep[T](function: Callable[[Array], T], keys: Array, *, devices: Devices | None = None) -> T:
    """Returns `jax.vmap(function)(keys)`, with the keys partitioned over devices.

    No device waits for another until the end, when every process gets all the results.

    Args:
        keys: One key per seed. Their number need not be a multiple of the number of devices.
        devices: By default all devices, of all processes.

    >>> keys = jax.random.split(jax.random.key(0), 3)
    >>> bool((sweep(jax.random.normal, keys) == jax.vmap(jax.random.normal)(keys)).all())
    True
    """
    mesh = _make_mesh(jax.devices() if devices is None else devices, "seeds")
    if not getattr(keys, "shape", ()) or not len(keys):
        raise ValueError("keys must hold one key per seed; use jax.random.split(key, seeds)")
    seeds = PartitionSpec("seeds")
    sharded = jax.shard_map(
        jax.vmap(function), mesh=mesh, in_specs=seeds, out_specs=seeds, check_vma=False
    )

    def map_padded(keys: Array) -> T:
        rows = jnp.arange(len(keys) + -len(keys) % mesh.size) % len(keys)
        return jax.tree.map(lambda leaf: leaf[: len(keys)], sharded(keys[rows]))

    with _set_mesh(None):
        replicated = NamedSharding(mesh, PartitionSpec())
        return jax.jit(map_padded, out_shardings=replicated)(uncommit_arrays(keys))
