"""Writes Cassandra's `.pomdp` format, within the grammar that pomdp-solve accepts."""

import pathlib
import re
from collections.abc import Iterator

import jax
import numpy as np
import scipy.sparse

from jaxrl_bmdp.pomdp.formats.tokens import PathLike
from jaxrl_bmdp.pomdp.matrices import Matrices, get_host_matrix, to_coo
from jaxrl_bmdp.pomdp.model import Model, check_model

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_KEYWORD = re.compile(
    "discount|values|states|actions|observations|T|O|R|uniform|identity|reward|cost|start|include"
    "|exclude|reset"
)
_INDEPENDENCE_TOLERANCE = 1e-6


def _format_declaration(axis: str, names: tuple[str, ...], size: int) -> str:
    if names and (len(names) != size or len(set(names)) != size):
        raise ValueError(f"model has {size} {axis}, so it needs {size} distinct names or none")
    for name in names:
        if not _NAME.fullmatch(name) or _KEYWORD.fullmatch(name):
            raise ValueError(
                f"the format cannot hold the name {name!r} among the {axis}: a name matches "
                f"{_NAME.pattern} and is not a keyword; rename it, or write indices with "
                f"model.replace({axis[:-1]}_names=())"
            )
    return f"{axis}: {' '.join(names) or size}"


def _format_entries(
    name: str, table: Matrices, layer: int, offsets: tuple[int, ...], suffix: str = ""
) -> Iterator[str]:
    """One statement for each non-zero entry at `layer`, with `offsets` added to its index."""
    layer = min(max(layer, 0), len(table) - 1)
    entries = to_coo(jax.tree.map(lambda leaf: np.asarray(leaf)[layer], table))
    indices = np.transpose(entries.coords) + offsets
    for index, value in zip(indices.tolist(), entries.data.tolist(), strict=True):
        yield f"{name}: {' : '.join(map(str, index))}{suffix} {value!r}"


def _format_statements(model: Model, layer_count: int) -> Iterator[str]:
    """The T, O and R statements, with a copy of the states for each layer."""
    # pomdp-solve fails on a file without an R statement.
    yield "R: * : * : * : * 0"
    for layer in range(layer_count):
        offset = layer * model.num_states
        next_offset = min(layer + 1, layer_count - 1) * model.num_states
        yield from _format_entries("T", model.transitions, layer, (0, offset, next_offset))
        yield from _format_entries("O", model.emissions, layer - 1, (0, offset, 0))
        if layer != model.horizon:
            yield from _format_entries("R", model.rewards, layer, (0, offset), " : * : *")


def _is_first_observation_informative(model: Model) -> bool:
    start = np.asarray(model.start, np.float64)
    emissions = scipy.sparse.csr_array(get_host_matrix(model.first_emissions))
    entries = emissions.tocoo()
    dependence = start[entries.row] * (entries.data - (start @ emissions)[entries.col])
    return bool(np.abs(dependence).max() > _INDEPENDENCE_TOLERANCE)


def write(path: PathLike, model: Model, *, drop_first_observation: bool = False) -> None:
    """Writes `model` as a `.pomdp` file, from which `read` gives the same numbers back.

    The format has no steps, so a model that changes with the step gets a copy of its states for
    each layer.

    Args:
        drop_first_observation: The format has no observation before the first action. A model in
            which that observation depends on the state is refused, unless this is set.
    """
    check_model(model)
    if model.basis is not None:
        raise TypeError("model must have integer observations, but has a Gaussian basis")
    if _is_first_observation_informative(model) and not drop_first_observation:
        raise ValueError(
            "the model's first observation depends on its state, and the format has none before "
            "the first action; pass drop_first_observation=True to write the model without it"
        )
    layer_count = 1 if model.is_stationary else model.horizon + 1
    start = np.pad(np.abs(np.asarray(model.start)), (0, (layer_count - 1) * model.num_states))
    lines = [
        f"discount: {model.discount!r}",
        "values: reward",
        _format_declaration("states", model.state_names if layer_count == 1 else (), len(start)),
        _format_declaration("actions", model.action_names, model.num_actions),
        _format_declaration("observations", model.observation_names, model.num_observations),
        "start: " + " ".join(map(repr, start.tolist())),
        *_format_statements(model, layer_count),
    ]
    pathlib.Path(path).write_text("\n".join(lines) + "\n", encoding="ascii")
