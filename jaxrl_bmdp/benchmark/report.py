"""Tables, learning curves and figures from the runs of a sweep."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from jaxrl_bmdp._utils.extras import import_extra
from jaxrl_bmdp.benchmark.records import Run

_CONFIDENCE = 0.95
_PANEL_COLUMNS = 3


def _group_runs[K: Hashable](runs: Iterable[Run], key: Callable[[Run], K]) -> dict[K, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def _name_task(run: Run) -> str:
    horizon = run.cell.horizon
    return run.cell.environment + ("" if horizon is None else f", H = {horizon}")


def _summarize_cell(runs: Sequence[Run]) -> str:
    """The median and the worst seed's episodes, and the number of seeds."""
    counts = []
    for seed_runs in _group_runs(runs, lambda run: run.seed).values():
        solved = [run.episodes for run in seed_runs if run.solved]
        counts.append(
            (False, min(solved)) if solved else (True, max(r.episodes for r in seed_runs))
        )
    summary = (statistics.median_high(counts), max(counts))
    return (
        " / ".join(f"{'>' * is_unsolved}{n:,}" for is_unsolved, n in summary) + f" ({len(counts)})"
    )


def format_table(runs: Sequence[Run]) -> str:
    """A Markdown table of the fewest episodes that solved each task.

    A cell gives the median / the worst seed, and the number of seeds. `>` marks a seed that is
    unsolved at its largest budget so far.
    """
    methods = list(_group_runs(runs, lambda run: run.cell.algorithm))
    rows = [["Task", *methods], ["---"] * (1 + len(methods))]
    for task, task_runs in _group_runs(runs, _name_task).items():
        cells = _group_runs(task_runs, lambda run: run.cell.algorithm)
        rows.append(
            [task, *(_summarize_cell(cells[m]) if m in cells else "not run" for m in methods)]
        )
    escaped = ([" ".join(text.replace("|", r"\|").split()) for text in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in escaped)


class LearningCurve(NamedTuple):
    """The mean score over seeds against the episodes, with a 95% confidence interval."""

    episodes: np.ndarray
    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def compute_learning_curve(runs: Sequence[Run]) -> LearningCurve:
    """The curve of one cell's runs. With one seed, the interval is NaN.

    At each episode count, a seed has the score of its longest run within that count, or else 0.
    The interval is Student's.
    """
    episodes = np.unique([run.episodes for run in runs])
    by_seed = _group_runs(sorted(runs, key=lambda run: run.episodes), lambda run: run.seed)
    scores = np.zeros((len(by_seed), len(episodes)))
    for row, seed_runs in zip(scores, by_seed.values(), strict=True):
        for run in seed_runs:
            row[episodes >= run.episodes] = run.score
    mean, count = scores.mean(0), len(scores)
    errors = scores.std(0) / np.sqrt(max(count - 1, 1))
    margin = stdtrit(count - 1, (1 + _CONFIDENCE) / 2) * errors
    return LearningCurve(episodes, mean, mean - margin, mean + margin)


def plot_runs(runs: Sequence[Run]) -> Any:
    """A matplotlib figure with a panel for each task, and a learning curve for each method."""
    tasks = _group_runs(runs, _name_task)
    if not tasks:
        raise ValueError("runs is empty, so there is nothing to plot")
    methods = list(_group_runs(runs, lambda run: run.cell.algorithm))
    shape = (-(-len(tasks) // _PANEL_COLUMNS), min(len(tasks), _PANEL_COLUMNS))
    size = (3 * shape[1] + 1.5, 2.5 * shape[0])
    figure = import_extra("matplotlib.figure", "plot").Figure(size, layout="constrained")
    lines = {}
    for index, (task, task_runs) in zip(itertools.count(1), tasks.items()):
        ax = figure.add_subplot(*shape, index)
        ax.set(xscale="log", ylim=(-0.05, 1.05), xlabel="episodes", ylabel="score")
        ax.set_title(task, parse_math=False)
        for method, cell_runs in _group_runs(task_runs, lambda run: run.cell.algorithm).items():
            curve, color = compute_learning_curve(cell_runs), f"C{methods.index(method)}"
            (lines[method],) = ax.step(curve.episodes, curve.mean, ".-", where="post", color=color)
            bounds = (curve.episodes, curve.lower, curve.upper)
            ax.fill_between(*bounds, step="post", color=color, alpha=0.2, linewidth=0)
    labels = [name.replace("$", r"\$") for name in lines]
    figure.legend(list(lines.values()), labels, loc="outside right upper", frameon=False)
    return figure
