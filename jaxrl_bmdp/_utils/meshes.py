"""Calls library code under the caller's mesh, whatever the types of its axes.

The library's code has no sharding annotations on its loops and gathers. It leaves them to the
compiler, which a mesh with explicit axes and the type checks of `jax.shard_map` do not allow.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp._utils.trees import PyTree


def uncommit_arrays[T](tree: T, mesh: jax.sharding.AbstractMesh | None = None) -> T:
    """Frees the arrays of `tree` that are committed to devices, except those on `mesh`."""

    def uncommit(leaf: Any) -> Any:
        is_concrete = isinstance(leaf, jax.Array) and not is_traced(leaf)
        if not (is_concrete and leaf.committed and leaf.is_fully_addressable):
            return leaf
        if isinstance(leaf.sharding, NamedSharding) and leaf.sharding.mesh.abstract_mesh == mesh:
            return leaf
        return jax.device_get(leaf)

    return jax.tree.map(uncommit, tree)


def _find_mesh(arguments: PyTree) -> jax.sharding.AbstractMesh:
    """The mesh of the context, or else that of an argument."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.empty or jax.device_count() == 1:
        return mesh
    arrays = (leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((each for each in meshes if each.explicit_axes), mesh)


def _call_with_auto_axes[T](function: Callable[..., T], arguments: PyTree, mesh: Any) -> T:
    leaves, treedef = jax.tree.flatten(arguments)

    def call_with_arrays(arrays: dict[int, jax.Array]) -> T:
        merged = [arrays.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(treedef, merged))

    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    replicated = NamedSharding(mesh, PartitionSpec())
    wrapped = jax.sharding.auto_axes(axes=mesh.explicit_axes, out_sharding=replicated)
    return wrapped(call_with_arrays)(arrays)


def _retype_aval(aval: Any, *, axes: frozenset[str]) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


# An identity that sets the manual axes over which a value is typed as varying. `jax.lax.pcast`
# only adds axes. With no differentiation rule it raises an error, where a gradient would be wrong.
_retype_p = Primitive("jaxrl_bmdp_retype")
_retype_p.def_impl(lambda value, *, axes: value)
_retype_p.def_abstract_eval(_retype_aval)
batching.defvectorized(_retype_p)
mlir.register_lowering(_retype_p, lambda context, value, *, axes: [value])


def _get_varying_axes(leaf: Any) -> frozenset[str]:
    return jax.typeof(leaf).manual_axis_type.varying if is_traced(leaf) else frozenset()


def _call_as_invariant[T](function: Callable[..., T], arguments: PyTree) -> T:
    """Types the inputs as invariant, and the outputs as varying over all that any input does."""

    def retype(leaf: Any, axes: frozenset[str]) -> Any:
        return leaf if _get_varying_axes(leaf) == axes else _retype_p.bind(leaf, axes=axes)

    axes = frozenset().union(*map(_get_varying_axes, jax.tree.leaves(arguments)))
    outputs = function(*jax.tree.map(lambda leaf: retype(leaf, frozenset()), arguments))
    return jax.tree.map(lambda leaf: retype(leaf, axes | _get_varying_axes(leaf)), outputs)


def call_under_mesh[T](function: Callable[..., T], *arguments: PyTree) -> T:
    """Returns `function(*arguments)`, a pytree of arrays, with sharding left to the compiler."""
    mesh = _find_mesh(arguments)
    if mesh.empty:
        return function(*arguments)
    if mesh.manual_axes:
        return _call_as_invariant(function, arguments)
    arguments = uncommit_arrays(arguments, mesh)
    if mesh.explicit_axes:
        return _call_with_auto_axes(function, arguments, mesh)
    return function(*arguments)
