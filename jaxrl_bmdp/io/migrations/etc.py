"""Version-1 conversions for `etc`, whose real observations were modelled by Gaussians."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_bmdp.io.migrations.tables import CheckpointTable, ClassTable, SavedCheckpoint
from jaxrl_bmdp.io.nodes import Node, build

_MODEL_TABLES = "start", "transitions", "emissions", "first_emissions", "rewards"
_FIT_ARRAYS = "payouts", "reward_variance", "visits", "shared", "score"
_RANGE_ARRAY_COUNT = 3


def _convert_result(fields: dict[str, Any]) -> Node:
    """Version 1 did not store `future`, so the representation has the default."""
    parts = {"model": fields["model"], "factors": None, "future": 1}
    representation = Node("pomdp.etc.representation", parts)
    return Node("pomdp.etc.result", fields | {"representation": representation})


def _convert_state(fields: dict[str, Any]) -> Node:
    """Version 1 had no test after its last round, so a finished run skips that step."""
    fits, history = build(fields["fits"]), build(fields["history"])
    models, scores, step = fits["model"], fits["score"], fields["step"]
    model = jax.tree.map(lambda leaf: leaf[scores.argmax()], models)
    tables = {name: getattr(models, name) for name in _MODEL_TABLES}
    fit = {
        "tables": Node("pomdp.em.tables", tables | {"reward_bins": fits["payouts"]}),
        "scores": jnp.where(step > 0, scores, -jnp.inf),
    }
    parts = {"model": model, "factors": None, "future": build(fields["confidence"]).windows.future}
    converted = {
        "step": step + (step == len(history.iterations)),
        "fit": Node("pomdp.etc.tabular_fit", fit) if model.basis is None else None,
        "representation": Node("pomdp.etc.representation", parts),
        "optimistic_policies": fields["optimists"],
    }
    kept = fields.keys() - {"fits", "ranges", "optimists"}
    return Node("pomdp.etc.state", {name: fields[name] for name in kept} | converted)


def _read_state_fields(old: SavedCheckpoint) -> dict[str, Any]:
    """The fields of the version-1 state, whose arrays were stored by position."""
    initial = old.initial_state
    basis, model, policy = None, initial.representation.model, initial.policy
    if model.basis is not None:
        basis = build(Node("pomdp.gaussians", {"means": 0, "scales": 0}))
        model = model.replace(basis=basis)
        policy = policy.replace(model=model)
    names = "key", "step", "episodes", "status"
    templates = {name: getattr(initial, name) for name in names} | {
        "data": initial.data.replace(terminated=None),
        "fits": (model, *(0 for _ in _FIT_ARRAYS)),
        "ranges": (0,) * _RANGE_ARRAY_COUNT,
        "confidence": initial.confidence.replace(
            partition=basis, reward_origin=None, reward_floor=None
        ),
        "policy": policy,
        "optimists": policy,
        "history": initial.history,
    }
    values = jax.tree.unflatten(jax.tree.structure(list(templates.values())), old.state)
    fields = dict(zip(templates, values, strict=True))
    return fields | {"fits": dict(zip(("model", *_FIT_ARRAYS), fields["fits"], strict=True))}


def _add_version_3_fields(state: Any, initial: Any) -> Any:
    """Earlier versions neither shifted nor clipped rewards. A finished run has no value bounds."""
    names = "reward_origin", "reward_floor"
    limits = {name: getattr(initial.confidence, name) for name in names}
    is_finished = state.step > len(state.history.iterations)
    return state.replace(
        confidence=state.confidence.replace(**limits),
        value_bounds=None if is_finished else initial.value_bounds,
        is_worse_than_uniform=initial.is_worse_than_uniform,
    )


def _convert_version_2_checkpoint(old: SavedCheckpoint) -> Any:
    return _add_version_3_fields(build(old.state, like=old.initial_state), old.initial_state)


def _convert_checkpoint(old: SavedCheckpoint) -> Any:
    """Keeps the episodes. An unfinished low-rank run trains its networks on them from scratch."""
    # Version 1 ran at discount 1 whatever the model stored, so that discount is accepted too.
    if old.current_settings.get("env.discount") == "1.0":
        old.drop_setting("env.discount")
    initial, state = old.initial_state, build(_convert_state(_read_state_fields(old)))
    state = _add_version_3_fields(state, initial)
    if state.step > len(state.history.iterations):
        return state
    schedule = {name: getattr(initial.history, name) for name in ("episodes", "iterations")}
    if state.fit is not None:
        return state.replace(history=state.history.replace(**schedule))
    # The policies of the completed rounds are lost, so those rounds get no weight in the mixture.
    schedule["iterations"] *= jnp.arange(len(state.history.iterations)) >= state.step
    kept = {name: getattr(state, name) for name in ("key", "step", "episodes", "status")}
    kept["data"] = state.data.replace(terminated=initial.data.terminated)
    return initial.replace(**kept, history=state.history.replace(**schedule))


CLASSES: ClassTable = {
    "History(episodes, fitted_value, iterations, loss, noise, optimistic_value, radius)": (
        "pomdp.etc.history"
    ),
    "EtcResult(episodes, history, mixture, model, policy, status)": _convert_result,
    (
        "EtcState(confidence, data, episodes, fits, history, key, optimists, policy, ranges, "
        "status, step)"
    ): _convert_state,
    "Etc(episodes, future, num_states, num_symbols, optimism, oracle, past, radius, uniform)": (
        "pomdp.etc.algorithm"
    ),
    "Losses(bellman, reward, start)": "pomdp.etc.losses",
    "ConfidenceSet(estimates, partition, radius, windows)": "pomdp.etc.confidence_set",
    "Fit(model, payouts, reward_variance, score, shared, visits)": dict,
    "Ranges(high, low, spread)": dict,
    "Windows(future, horizon, num_actions, num_symbols, past)": "pomdp.etc.windows",
    "Estimates(densities, rewards)": "pomdp.etc.estimates",
}

CHECKPOINTS: CheckpointTable = {"Etc": _convert_checkpoint}

VERSION_2_CLASSES: ClassTable = {}

VERSION_2_CHECKPOINTS: CheckpointTable = {"pomdp.etc.algorithm": _convert_version_2_checkpoint}
