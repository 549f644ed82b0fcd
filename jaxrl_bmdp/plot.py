"""Plots of a learner's results. They need matplotlib, which is imported on first use.

Each returns its figure. Those with one panel draw on `ax`, if it is given.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrl_bmdp import pomdp
from jaxrl_bmdp._utils.extras import import_extra
from jaxrl_bmdp.analysis import CoverQuality, decoder_accuracy
from jaxrl_bmdp.analysis.exact import get_latent_model
from jaxrl_bmdp.block.solve import Solution
from jaxrl_bmdp.core.validation import check_index

# matplotlib's own types would require importing it.
type Axes = Any
type Figure = Any

_MAX_LABELS = 12
_MAX_STATES = 32
_MIN_PROBABILITY = 0.01
_GREY = "0.85"


def _make_subplots(*shape: int, **options: Any) -> tuple[Figure, Any]:
    pyplot = import_extra("matplotlib.pyplot", "plot")
    return pyplot.subplots(*shape, layout="constrained", **options)


def _prepare_axes(ax: Axes, size: tuple[float, float], **labels: str) -> Axes:
    ax = _make_subplots(figsize=size)[1] if ax is None else ax
    ax.set(**labels)
    return ax


def _use_integer_ticks(*axes: Any) -> None:
    for axis in axes:
        axis.get_major_locator().set_params(integer=True, min_n_ticks=1)


def _check_unbatched(name: str, array: ArrayLike, ndim: int) -> np.ndarray:
    if np.ndim(array) != ndim:
        raise ValueError(f"{name} must be of one seed; select one with take({name}, index)")
    return np.asarray(array)


def coverage(quality: CoverQuality, *, ax: Axes = None) -> Figure:
    """How often a cover reaches each true state, as a fraction of the maximum over policies.

    Args:
        quality: From `analysis.cover_quality`. Unreachable states are grey.
    """
    best = _check_unbatched("quality", quality.best, 2)
    fraction = np.ma.masked_where(best == 0, quality.reached) / np.where(best > 0, best, 1)
    title = f"Coverage: alpha = {np.min(quality.alpha):.2f} (grey: unreachable)"
    ax = _prepare_axes(
        ax, (8, 2 + min(best.shape[1], 24) / 6), xlabel="layer", ylabel="state", title=title
    )
    ax.set_facecolor(_GREY)
    image = ax.imshow(fraction.T, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="reached / best", aspect=10)
    _use_integer_ticks(ax.xaxis, ax.yaxis)
    return ax.figure


def confusion(table: ArrayLike, *, ax: Axes = None) -> Figure:
    """A decoder's codes against the true states, as a fraction of each state's observations.

    Args:
        table: From `analysis.confusion`. Unobserved states are grey.
    """
    table = _check_unbatched("table", table, 2)
    fractions = np.ma.divide(table, table.sum(axis=1, keepdims=True))
    title = f"Decoder accuracy: {float(decoder_accuracy(table)):.1%}"
    ax = _prepare_axes(ax, (4.6, 3.8), xlabel="code", ylabel="true state", title=title)
    ax.set_facecolor(_GREY)
    image = ax.imshow(fractions, vmin=0, vmax=1, cmap="Blues", aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="fraction of the state's observations")
    if max(table.shape) <= _MAX_LABELS:
        for state, code in np.argwhere(fractions.filled(0) >= 0.005):
            fraction = fractions[state, code]
            colour = "white" if fraction > 0.5 else "black"
            ax.text(code, state, f"{fraction:.2f}", ha="center", va="center", color=colour, size=8)
    _use_integer_ticks(ax.xaxis, ax.yaxis)
    return ax.figure


def latent_graph(model: Any, *, layers: range | None = None, ax: Axes = None) -> Figure:
    """The states of each layer, and the transitions between them.

    A line's width is the transition's probability, maximised over actions. The transitions of the
    best policy are coloured, and their states are labelled with its action. With more than 32
    states a layer, only the best policy's transitions are drawn.

    Args:
        model: A `LatentModel`, or a `Solution` or `BlockMDP` that has one.
        layers: Which layers to draw the transitions of; by default the first 12.
    """
    model = get_latent_model(model)
    transitions = _check_unbatched("model", model.transitions, 4)
    layers = range(min(model.horizon, _MAX_LABELS)) if layers is None else layers
    check_index("layers", list(layers), model.horizon)
    is_observed = transitions.sum(-1) > 0
    actions = np.where(is_observed, model.action_values(), -np.inf).argmax(-1)
    size = (min(2 + 0.6 * len(layers), 16), 1.8 + min(model.num_states, 24) / 3)
    title = "Latent graph (orange: the best policy and its actions)"
    ax = _prepare_axes(
        ax, (max(size[0], 5.5), size[1]), xlabel="layer", ylabel="state", title=title
    )

    reachable = visited = np.asarray(model.start) > 0
    for layer in range(max(layers) + 1):
        probabilities = transitions[layer].max(axis=1) * reachable[:, None]
        on_policy = transitions[layer, np.arange(model.num_states), actions[layer]]
        on_policy = on_policy * visited[:, None]
        if layer in layers:
            _draw_transitions(ax, layer, on_policy, color="C1", zorder=2)
        if layer in layers and model.num_states <= _MAX_STATES:
            _draw_transitions(ax, layer, probabilities, color="0.75", zorder=1)
            _draw_states(ax, layer + 1, probabilities.any(axis=0))
            _draw_states(ax, layer, reachable)
            for state in np.flatnonzero(visited):
                ax.text(layer, state, actions[layer, state], ha="center", va="center", zorder=4)
        reachable, visited = probabilities.any(axis=0), (on_policy > _MIN_PROBABILITY).any(axis=0)
    ax.set_ylim(model.num_states - 0.5, -0.5)
    _use_integer_ticks(ax.xaxis, ax.yaxis)
    return ax.figure


def _draw_transitions(ax: Axes, layer: int, probabilities: np.ndarray, **style: Any) -> None:
    for source, target in np.argwhere(probabilities > _MIN_PROBABILITY):
        width = 3 * probabilities[source, target]
        ax.plot([layer, layer + 1], [source, target], linewidth=width, **style)


def _draw_states(ax: Axes, layer: int, selected: np.ndarray) -> None:
    states = np.flatnonzero(selected)
    ax.scatter(np.full(len(states), layer), states, 220, "white", edgecolors="0.3", zorder=3)


def examples(solution: Solution, *, layer: int, codes: Sequence[int] | None = None) -> Figure:
    """A few observations for each code of a layer: as images if they are, and else as lines.

    Args:
        codes: The codes to show; by default the first 32 that the layer uses.
    """
    transitions = _check_unbatched("solution", solution.model.transitions, 4)
    check_index("layer", layer, len(transitions) + 1)
    inflow = transitions[layer - 1].sum(axis=(0, 1)) if layer else solution.model.start
    used_codes = np.flatnonzero(inflow).tolist()
    if not used_codes:
        raise ValueError(f"layer {layer} has no codes, as the run ended earlier; see its status")
    codes = used_codes[:_MAX_STATES] if codes is None else list(codes)
    if not codes or not set(codes) <= set(used_codes):
        raise ValueError(f"codes must be among those of layer {layer}, {used_codes}, not {codes}")
    selected = np.asarray(solution.examples)[layer, codes]
    shape = selected.shape[2:]
    is_image = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))
    columns = selected.shape[1] if is_image else 1
    size = (1 + 1.2 * columns if is_image else 7, 0.8 + 1.1 * len(codes))
    options = {"figsize": size, "sharex": True, "sharey": True, "squeeze": False}
    figure, grid = _make_subplots(len(codes), columns, **options)
    figure.suptitle(f"Observations of each code in layer {layer}")
    for code, row, observations in zip(codes, grid, selected.astype(float), strict=True):
        row[0].set_ylabel(f"code {code}")
        if is_image:
            scaled = (observations - float(selected.min())) / (np.ptp(selected.astype(float)) or 1)
            for ax, image in zip(row, scaled, strict=True):
                ax.imshow(image, vmin=0, vmax=1, cmap="gray")
                ax.set(xticks=[], yticks=[])
        else:
            entries = observations.reshape(len(observations), -1).T
            row[0].plot(entries, marker="." if len(entries) <= 32 else "", linewidth=0.8)
            _use_integer_ticks(row[0].xaxis)
            grid[-1, 0].set_xlabel("entry of the observation")
    return figure


def learning_curves(log: Sequence[Mapping[str, float]], *, names: Sequence[str] = ()) -> Figure:
    """One panel for each metric, against the episodes used so far.

    Args:
        log: What a learner passed to its callback, as with `callback=log.append`.
        names: The metrics to show; by default all.
    """
    rows = [row for row in log if row.keys() - {"step", "episodes"}]
    available = list(dict.fromkeys(name for row in rows for name in row if name != "episodes"))
    names = names or [name for name in available if name != "step"]
    if not names or not set(names) <= set(available):
        raise ValueError(f"names must be among the metrics in log, which has {available}")
    size = (7, 0.7 + 1.3 * len(names))
    figure, grid = _make_subplots(len(names), figsize=size, sharex=True, squeeze=False)
    for name, ax in zip(names, grid[:, 0], strict=True):
        points = [(row["episodes"], row[name]) for row in rows if name in row]
        ax.plot(*np.transpose(points), marker=".", markersize=4, linewidth=1)
        ax.set_ylabel(name.replace("_", " "))
    grid[-1, 0].set_xlabel("episodes")
    figure.align_ylabels()
    return figure


def pomdp_model(solution: pomdp.Solution, *, layer: int = 0) -> Figure:
    """The learned transitions, emissions and rewards of each action, for the states in use.

    Args:
        layer: The step whose tables to show, if the model is not stationary.
    """
    model, count = solution.model, int(_check_unbatched("solution", solution.state_count, 0))
    check_index("layer", layer, model.horizon)
    transitions = np.asarray(model.transitions)[layer, :, :count, :count]
    emissions = np.asarray(model.emissions)[0, :, :count]
    rewards = np.asarray(model.rewards)[layer, :, :count]
    action_count = min(model.num_actions, _MAX_LABELS)
    options = {"figsize": (1 + 2.4 * action_count, 7), "sharey": True, "squeeze": False}
    figure, grid = _make_subplots(3, action_count, **options)
    figure.suptitle("Learned model" + ("" if solution.is_stationary else f" at step {layer}"))
    for action, (top, middle, bottom) in enumerate(grid.T):
        top.set(title=f"action {action}", xlabel="next state")
        middle.set(xlabel="symbol on arrival")
        for ax, table in ((top, transitions), (middle, emissions)):
            image = ax.imshow(table[action], vmin=0, vmax=1, cmap="Blues", aspect="auto")
            _use_integer_ticks(ax.xaxis, ax.yaxis)
        bottom.barh(np.arange(count), rewards[action])
        bottom.set(xlabel="reward", ylim=(count - 0.5, -0.5))
    for ax in grid[:, 0]:
        ax.set_ylabel("state")
    figure.colorbar(image, ax=grid[:2], label="probability")
    return figure


def gap_and_radius(result: pomdp.EtcResult, model: pomdp.Model | None = None) -> Figure:
    """ETC's confidence radius and loss by round, and how far its mixture is from the optimum.

    In theory both fall as one over the square root of the episodes, which is the dotted line.

    Args:
        model: The true model, with integer observations. Without it the gap is omitted.
    """
    history = result.history
    episodes = _check_unbatched("result", history.episodes, 1)
    panels = {"Bellman loss": {"confidence radius": history.radius, "fitted model": history.loss}}
    if model is not None:
        values = jax.vmap(lambda each: pomdp.value(model, each))(result.mixture.policies)
        gaps, weights = float(pomdp.plan(model).value) - np.asarray(values), result.mixture.weights
        panels["gap to the optimum"] = {"mixture": np.cumsum(gaps * weights) / np.cumsum(weights)}
    figure, grid = _make_subplots(1, len(panels), figsize=(4.5 * len(panels), 3.6), squeeze=False)
    for (label, curves), ax in zip(panels.items(), grid[0], strict=True):
        for name, curve in curves.items():
            ax.plot(episodes, curve, marker=".", label=name)
        reference = np.asarray(next(iter(curves.values())))[-1] * np.sqrt(episodes[-1] / episodes)
        ax.plot(episodes, reference, ":", color="0.4", label="slope -1/2")
        scale = "log" if reference[-1] > 0 else "linear"
        ax.set(xscale="log", yscale=scale, xlabel="episodes", ylabel=label)
        ax.legend()
    return figure
