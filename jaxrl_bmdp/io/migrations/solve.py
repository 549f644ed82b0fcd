"""Conversions for `solve`, whose earlier checkpoints become warm starts.

Version 1 had a decoder and a dense model for each layer. Version 2 had another state of the run.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp.io.migrations.tables import (
    CheckpointTable,
    ClassTable,
    SavedCheckpoint,
    rename_fields,
)
from jaxrl_bmdp.io.nodes import Node, build

_LEADING_ARRAYS = 5  # The key, the step, the episode count and the two arrays of the status.
_DECODER_ARRAYS = 7  # Besides the variables of the networks.
_TRAILING_ARRAYS = 28


def _convert_decoder(fields: dict[str, Any]) -> Node:
    """The affine kind saw unscaled observations, so its layers get the identity as their scaler."""
    is_affine, scaler = fields["kind"] == 0, fields["scaler"].fields
    mask = jnp.expand_dims(is_affine, range(is_affine.ndim, scaler["mean"].ndim))
    mean, scale = jnp.where(mask, 0, scaler["mean"]), jnp.where(is_affine, 1, scaler["scale"])
    kept = {name: fields[name] for name in ("modules", "kind", "variables", "codes")}
    scaler = Node("representation.scaler", {"mean": mean, "scale": scale})
    decoders = kept | {"scaler": scaler, "classifier": fields["readout"]}
    return Node("solve.layer_decoders", {"decoders": Node("representation.decoder", decoders)})


def _convert_policy(fields: dict[str, Any]) -> Node:
    actions = fields["plans"][..., 0, :, :]
    return Node("solve.code_policy", {"encoder": fields["decoders"], "actions": actions})


def _convert_cover(fields: dict[str, Any]) -> Node:
    """Every entry of the dense model becomes an edge."""
    model = fields["model"].fields
    *seeds, horizon, size, num_actions, _ = model["transitions"].shape

    def repeat_for_seeds(array: Array) -> Array:
        return jnp.broadcast_to(array, (*seeds, *array.shape))

    pairs, successors = jnp.divmod(jnp.arange(size * num_actions * size, dtype=jnp.int32), size)
    sparse = {
        "start": model["start"],
        "pairs": repeat_for_seeds(pairs),
        "successors": repeat_for_seeds(successors),
        "probabilities": model["transitions"].reshape(*seeds, horizon, -1),
        "rewards": model["rewards"].reshape(*seeds, horizon, -1)[..., pairs],
        "num_actions": num_actions,
    }
    codes = repeat_for_seeds(jnp.tile(jnp.arange(size, dtype=jnp.int32), (horizon + 1, 1)))
    parts = {"model": Node("solve.sparse_model", sparse), "layer_codes": codes}
    return Node("solve.model_cover", {"encoder": fields["decoders"], **parts})


def _convert_solution(fields: dict[str, Any]) -> Node:
    infinity = jnp.full(fields["episodes"].shape, jnp.inf, jnp.float32)
    bounds = {"lower": -infinity, "upper": infinity, "optimum": infinity, "regret": infinity}
    kept = {name: value for name, value in fields.items() if name != "examples"}
    added = {"value_bounds": Node("solve.value_bounds", bounds), "counts": None}
    return Node("solve.solution", kept | added | {"code_examples": fields["examples"]})


def _rebuild_networks(old: SavedCheckpoint, cells: int, obs: Array) -> list[tuple[Any, Any]]:
    """The networks that a version-1 run with these settings had, and their variables' shapes."""
    if (own := old.algorithm.decoder) is not None:
        nodes = [Node("representation.concatenated_ensemble", {"module": own, "outputs": cells})]
    else:
        nodes = [
            Node("representation.linear", {"outputs": cells}),
            Node("representation.mlp", {"outputs": cells, "hidden": (max(32, 2 * cells),)}),
        ]
        if obs.ndim in (2, 3) and min(obs.shape[:2]) >= 8:
            nodes.append(Node("representation.conv", {"outputs": cells}))
    scaler = old.initial_state.tables.encoder.scaler

    def init_variables(module: Any) -> Any:
        return module.init(jax.random.key(0), scaler.prepare_input(module, obs))

    return [(m, jax.eval_shape(lambda m=m: init_variables(m))) for m in map(build, nodes)]


def _convert_checkpoint(old: SavedCheckpoint) -> Any:
    """Rebuilds the solution so far, and starts a run from it. Only new episodes are counted."""
    arrays: Iterator[Array] = iter(old.state[_LEADING_ARRAYS:])
    key, _, episodes = old.state[:3]
    kind, origin, weights, bias, mean, scale = (next(arrays) for _ in range(_DECODER_ARRAYS - 1))
    has_networks = len(old.state) > _LEADING_ARRAYS + _DECODER_ARRAYS + _TRAILING_ARRAYS
    obs = old.initial_state.buffer.observations[0, 0]
    networks = _rebuild_networks(old, bias.shape[1], obs) if has_networks else []
    variables = tuple(jax.tree.map(lambda _: next(arrays), shapes) for _, shapes in networks)
    codes, counts, rewards, _, examples = (next(arrays) for _ in range(5))
    classifier = {"origin": origin, "weights": weights, "bias": bias}
    decoders = _convert_decoder(
        {
            "modules": tuple(module for module, _ in networks),
            "kind": kind,
            "readout": Node("representation.linear_classifier", classifier),
            "scaler": Node("representation.scaler", {"mean": mean, "scale": scale}),
            "variables": variables,
            "codes": codes,
        }
    )
    # Row t of the counts holds the arrivals in layer t, so row 0 is the start.
    rows = counts / jnp.maximum(counts.sum(-1, keepdims=True), 1)
    model = {"start": rows[0, 0, 0], "transitions": rows[1:], "rewards": rewards[1:]}
    cover = build(_convert_cover({"decoders": decoders, "model": Node("core.latent_model", model)}))
    policy = _convert_policy({"decoders": decoders, "plans": cover.model.plan_actions()[None]})
    fields = {"episodes": episodes, "status": old.initial_state.status, "diagnostics": None}
    solution = _convert_solution(fields | {"policy": policy, "cover": cover, "examples": examples})
    old.drop_setting("adaptive")
    return old.algorithm.replace(warm_start=build(solution)).init(key, old.env)


def _convert_version_2_checkpoint(old: SavedCheckpoint) -> Any:
    """Starts a run from the saved encoder and counts. Only new episodes are counted."""
    fields, state = old.state.fields["tables"].fields, old.initial_state
    parts = {name: fields[name] for name in ("encoder", "counts", "examples")}
    old.drop_setting("config.max_history_effect")  # Its default changed.
    return state.restore_tables(**build(parts, like=state.tables.encoder))


CLASSES: ClassTable = {
    "Decoder(codes, kind, modules, readout, scaler, variables)": _convert_decoder,
    "Diagnostics(chance, codes, episodes, log_loss)": "solve.diagnostics",
    "LatentCover(decoders, model)": _convert_cover,
    "LatentPolicy(decoders, plans)": _convert_policy,
    "Solution(cover, diagnostics, episodes, examples, policy, status)": _convert_solution,
    "Solve(adaptive, decoder, episodes, gradients, multi_step, num_states, optimizer, proposals)": (
        "solve.solve"
    ),
}

CHECKPOINTS: CheckpointTable = {"Solve": _convert_checkpoint}

VERSION_2_CLASSES: ClassTable = {
    "solve.config": rename_fields("solve.config", log_bayes_factor=None),
}

VERSION_2_CHECKPOINTS: CheckpointTable = {"solve.solve": _convert_version_2_checkpoint}
