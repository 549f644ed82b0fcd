"""Version-1 conversions for representations and the published Block MDP algorithms."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp.io.fingerprints import describe_value
from jaxrl_bmdp.io.migrations.tables import (
    CheckpointTable,
    ClassTable,
    SavedCheckpoint,
    rename_fields,
)
from jaxrl_bmdp.io.nodes import Node
from jaxrl_bmdp.io.tags import get_tag

_DECODER = "representation.decoder"
_LSVI_FIELDS = "iterations, num_states, uniform_iterations"
_BRIEE_FIELDS = "iterations, num_states, proposals, uniform_iterations"


def _convert_lookup(names: Array, trained: Array) -> tuple[Array, Array]:
    """Returns `kind` and `codes`. Version 1 applied its lookup table to networks only."""
    identity = jnp.arange(names.shape[-1], dtype=names.dtype).reshape((1,) * trained.ndim + (-1,))
    return trained.astype(jnp.int32), jnp.where(trained[..., None], names, identity)


def _convert_decoder(fields: dict[str, Any]) -> Node:
    kind, codes = _convert_lookup(fields["names"], fields["trained"])
    converted = {"modules": (fields["module"],), "variables": (fields["variables"],)}
    converted |= {"scaler": fields["scaler"], "classifier": fields["readout"]}
    return Node(_DECODER, converted | {"kind": kind, "codes": codes})


def _convert_cover_state(fields: dict[str, Any]) -> Node:
    tag = "block.cover_state" if "decoders" in fields else "block.tabular_cover_state"
    cover, batch_shape = fields["cover"].fields, fields["step"].shape
    counts = jnp.zeros((*batch_shape, cover["horizon"], cover["num_states"]), jnp.float32)
    rename = rename_fields(tag, ledger="evidence", promise="coverage_bound", rarity="surprisal")
    return rename(fields | {"visit_counts": counts})


CLASSES: ClassTable = {
    "Conv(channels, name, outputs)": "representation.conv",
    "Linear(name, outputs)": "representation.linear",
    "MLP(activation, hidden, name, outputs)": "representation.mlp",
    "Widened(module, name, outputs)": "representation.concatenated_ensemble",
    "Scaler(mean, scale)": "representation.scaler",
    "Readout(bias, origin, weights)": "representation.linear_classifier",
    "Decoder(module, names, readout, scaler, trained, variables)": _convert_decoder,
    "InPlainView()": "representation.identity_decoder",
    "Projection(name, outputs)": "block.projection",
    "TanhHead(bound, hidden, name, outputs)": "block.tanh_head",
    "TableRule(choices, decoder)": rename_fields("block.tabular_layer_policy", choices="labels"),
    "HeadRule(module, scaler, variables)": "block.network_layer_policy",
    "Aimed(cover, goal, index)": "block.goal_conditioned_policy",
    "MarkovPolicy(rules)": rename_fields("block.markov_policy", rules="layer_policies"),
    "BackwardCover(horizon, num_actions, num_states, rules)": rename_fields(
        "block.backward_cover", rules="layer_policies"
    ),
    "ComposedCover(horizon, num_actions, num_states, routes, rules)": rename_fields(
        "block.composed_cover", rules="layer_policies", routes="targets"
    ),
    "SearchedCover(horizon, num_actions, num_states, rules)": rename_fields(
        "block.searched_cover", rules="layer_policies"
    ),
    "LinearValues(features, uncertainty, weights)": "block.linear_values",
    "TrueStates(size)": "block.one_hot_features",
    "SoftCodes(decoder, sharpness)": rename_fields(
        "block.softmax_features", sharpness="inverse_temperature"
    ),
    # States, which a user's own loop may have saved.
    "Ledger(evidence, excused)": rename_fields(
        "block.layer_evidence", evidence="log_bayes_factors", excused="has_distinct_states"
    ),
    "Promise(chances, decoder)": rename_fields(
        "block.coverage_lower_bound", chances="probabilities"
    ),
    "Exploration(cover, decoders, episodes, key, ledger, promise, rarity, status, step, targets)": (
        _convert_cover_state
    ),
    "TabularExploration(cover, episodes, key, ledger, status, step)": _convert_cover_state,
    "Planning(decoder, episodes, key, ledger, policy, status, step)": rename_fields(
        "block.psdp_state", decoder="decoders", ledger="evidence"
    ),
    "Transitions(actions, next_obs, obs, rewards)": "block.replay_buffer",
    "Optimism(buffers, episodes, key, status, step, values)": "block.lsvi_state",
    # Settings.
    "Tables(decoder, num_states, proposals, training)": "block.tabular_function_class",
    "Heads(decoder, head, num_states, proposals, scaled, training)": rename_fields(
        "block.neural_function_class", scaled="standardize"
    ),
    "MusIK(classes, samples)": rename_fields("block.musik", classes="function_class"),
    "MusIKComp(classes, samples)": rename_fields("block.musik_comp", classes="function_class"),
    "Homer(classes, samples)": rename_fields("block.homer", classes="function_class"),
    "HomerWithPSDP(classes, samples)": rename_fields(
        "block.homer_with_psdp", classes="function_class"
    ),
    "PSDP(classes, cover, reward, samples)": rename_fields("block.psdp", classes="function_class"),
    "MusIKTab(num_states, samples)": "block.musik_tab",
    "MinMax(decoder, discriminator, penalty, published, rounds, training)": "block.min_max_game",
    f"LSVI(batch, bonus, capacity, hopeful, {_LSVI_FIELDS})": rename_fields(
        "block.lsvi", hopeful="optimistic_prior"
    ),
    f"Briee(batch, bonus, capacity, game, hopeful, {_BRIEE_FIELDS})": rename_fields(
        "block.briee", hopeful="optimistic_prior"
    ),
    f"LSVI(batch, bonus, capacity, {_LSVI_FIELDS})": "block.lsvi",
    f"Briee(batch, bonus, capacity, game, {_BRIEE_FIELDS})": "block.briee",
}


def _is_decoder(node: Any) -> bool:
    return get_tag(type(node)) == _DECODER


def _convert_leaves(checkpoint: SavedCheckpoint) -> Iterator[Array]:
    """Yields the saved arrays in the current order, in which a decoder starts with its `kind`."""
    arrays = iter(checkpoint.state)
    for node in jax.tree.leaves(checkpoint.initial_state, is_leaf=_is_decoder):
        saved = list(itertools.islice(arrays, len(jax.tree.leaves(node))))
        if _is_decoder(node):
            kind, codes = _convert_lookup(*saved[-2:])
            saved = [kind, *saved[:-2], codes]
        yield from saved
    yield from arrays


def _convert_cover_learner(checkpoint: SavedCheckpoint) -> Any:
    """Visit counts are new, and matter only to an exploration rule, so they start at zero."""
    return checkpoint.unflatten(
        [*_convert_leaves(checkpoint), checkpoint.initial_state.visit_counts]
    )


def _convert_psdp(checkpoint: SavedCheckpoint) -> Any:
    """The cover is a setting, so the descriptions of its decoders are converted too."""
    settings = checkpoint.settings
    for prefix in [name.removesuffix("trained") for name in settings if name.endswith(".trained")]:
        checkpoint.rename_setting(f"{prefix}readout", f"{prefix}classifier")
        settings[f"{prefix}variables"] = f"({settings[f'{prefix}variables']})"
        for name in ("module", "names", "trained"):
            checkpoint.drop_setting(prefix + name)
    return checkpoint.unflatten(list(_convert_leaves(checkpoint)))


def _convert_lsvi(checkpoint: SavedCheckpoint) -> Any:
    """The earliest runs have no optimistic prior, and their default bonus H / 5 is superseded."""
    settings = checkpoint.settings
    former_default = describe_value(jnp.float32(0.2 * int(settings["env.horizon"])))
    if "optimistic_prior" not in settings and settings["bonus"] == former_default:
        checkpoint.drop_setting("bonus")
    return checkpoint.unflatten(list(_convert_leaves(checkpoint)))


def _convert_briee(checkpoint: SavedCheckpoint) -> Any:
    """A run continues with the current defaults of the game, in place of the former defaults."""
    settings = checkpoint.settings
    if settings["game.published"] == "False":
        if (settings["game.training.steps"], settings["game.training.batch_size"]) == ("24", "256"):
            checkpoint.drop_setting("game.training")
        for name in ("discriminator", "rounds", "penalty"):
            checkpoint.drop_setting(f"game.{name}")
    return _convert_lsvi(checkpoint)


CHECKPOINTS: CheckpointTable = {
    **dict.fromkeys(
        ("MusIK", "MusIKComp", "MusIKTab", "Homer", "HomerWithPSDP"), _convert_cover_learner
    ),
    "PSDP": _convert_psdp,
    "LSVI": _convert_lsvi,
    "Briee": _convert_briee,
}
