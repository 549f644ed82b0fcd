"""The `Command` and `Report` types, and the steps that subcommands share."""

import argparse
import dataclasses
import json
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_bmdp import plot
from jaxrl_bmdp._utils.extras import import_extra
from jaxrl_bmdp.core.driver import RunOptions
from jaxrl_bmdp.core.protocols import Environment, Policy
from jaxrl_bmdp.core.results import Result
from jaxrl_bmdp.core.rollout import evaluate
from jaxrl_bmdp.core.status import Code
from jaxrl_bmdp.core.validation import check_index, check_size
from jaxrl_bmdp.io.serialization import save


def _convert_to_json(value: Any) -> Any:
    """`value` in the types of JSON, which has no NaN or infinity."""
    if isinstance(value, Array | np.ndarray | np.generic):
        value = np.asarray(value).tolist()
    if isinstance(value, list | tuple):
        return [_convert_to_json(each) for each in value]
    if isinstance(value, dict):
        return {name: _convert_to_json(each) for name, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Report:
    """The output of a subcommand, as rows of text and as JSON fields.

    >>> report = Report(algorithm="plan")
    >>> report.add("value", "about 1.5", value=np.float32(1.5), error=np.nan)
    >>> report.format_text()
    'value  about 1.5'
    >>> report.format_json()
    '{"ok": true, "algorithm": "plan", "value": 1.5, "error": null}'
    """

    def __init__(self, **fields: Any) -> None:
        self.rows: dict[str, str] = {}
        self.fields = {"ok": True, **fields}

    @property
    def ok(self) -> bool:
        """Whether the run succeeded."""
        return bool(self.fields["ok"])

    def add(self, label: str, text: str, /, **fields: Any) -> None:
        """Adds one row, and the fields that it shows."""
        self.rows[label] = text
        self.fields |= fields

    def format_text(self) -> str:
        """The rows, with those that name files last."""
        width = max(map(len, self.rows))
        labels = sorted(self.rows, key=lambda label: label in ("saved", "plots"))
        return "\n".join(f"{label:<{width}}  {self.rows[label]}".lstrip() for label in labels)

    def format_json(self) -> str:
        return json.dumps(_convert_to_json(self.fields), allow_nan=False)


@dataclasses.dataclass(frozen=True)
class Command:
    """A subcommand. `main` adds `--seed`, `--json` and `--no-cache` to each.

    Attributes:
        configure: Adds the subcommand's arguments to its parser. It runs for every command.
        execute: Runs it. `ValueError`, `TypeError` and `OSError` become one-line errors.
    """

    name: str
    summary: str
    configure: Callable[[argparse.ArgumentParser], None]
    execute: Callable[[argparse.Namespace], Report]


def split_seed(args: argparse.Namespace) -> tuple[Array, ...]:
    """Three keys: for the environment, the learner and the evaluation."""
    check_index("--seed", args.seed, 2**32)
    return tuple(jax.random.split(jax.random.key(args.seed), 3))


def add_learning_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options that `run_learner` and `evaluate_policy` read."""
    group = parser.add_argument_group("run options")
    group.add_argument(
        "--eval-episodes",
        type=int,
        default=1000,
        metavar="INT",
        help="fresh episodes that evaluate each policy; default: 1000",
    )
    group.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a progress bar; default: in terminals",
    )
    group.add_argument("--save", type=Path, metavar="FILE", help="write the result to this file")
    group.add_argument(
        "--checkpoint",
        type=Path,
        metavar="FILE",
        help="save checkpoints to this file, and resume from it",
    )
    group.add_argument("--plots", type=Path, metavar="DIRECTORY", help="write PNG plots here")


def write_plot(args: argparse.Namespace, report: Report, name: str, figure: Any) -> None:
    """Writes a figure of `jaxrl_bmdp.plot` to the directory of `--plots`."""
    path = args.plots / f"{name}.png"
    figure.savefig(path, dpi=150)
    import_extra("matplotlib.pyplot", "plot").close(figure)
    paths = [*report.fields.get("plots", ()), str(path)]
    report.add("plots", ", ".join(paths), plots=paths)


def check_output_file(flag: str, path: Path | None) -> None:
    """Raises `ValueError` if `path` is given, and no file can be written there."""
    if path and (path.is_dir() or not os.access(path.resolve().parent, os.W_OK)):
        raise ValueError(f"{flag} must name a file in a writable directory, not {path}")


def _check_options(args: argparse.Namespace) -> None:
    """Validates, before the run, the options that are used only after it."""
    check_size("--eval-episodes", args.eval_episodes)
    check_output_file("--save", args.save)
    if args.plots:
        import_extra("matplotlib", "plot").use("agg")
        args.plots.mkdir(parents=True, exist_ok=True)


def _add_value_bounds(report: Report, bounds: Any) -> None:
    values = {name: float(getattr(bounds, name)) for name in ("lower", "upper", "optimum")}
    text = "value from {lower:.3f} to {upper:.3f}, optimum at most {optimum:.3f}".format(**values)
    report.add("bounds", text, value_bounds=values)


def run_learner[R: Result](
    args: argparse.Namespace, report: Report, learner: Callable[..., R]
) -> R:
    """Calls `learner` with the requested `RunOptions`, and reports its status, cost and bounds."""
    _check_options(args)
    log: list[dict[str, Any]] = []
    options = RunOptions(
        progress=args.progress,
        checkpoint=args.checkpoint,
        callback=log.append if args.plots else None,
    )
    start_time = time.perf_counter()
    result = jax.block_until_ready(learner(**options))
    seconds = time.perf_counter() - start_time
    code, layer = Code(int(result.status.code)), int(result.status.layer)
    status = {"code": code.name, "layer": layer, "message": result.status.message}
    report.add("status", result.status.message, ok=code == Code.OK, status=status)
    report.add("episodes", f"{int(result.episodes):,}", episodes=result.episodes)
    report.add("seconds", f"{seconds:.1f}", seconds=seconds)
    if (bounds := getattr(result, "value_bounds", None)) is not None:
        _add_value_bounds(report, bounds)
    if args.save:
        save(args.save, result)
        report.add("saved", str(args.save), saved=str(args.save))
    if any(row.keys() - {"step", "episodes"} for row in log):
        write_plot(args, report, "learning-curves", plot.learning_curves(log))
    return result


def evaluate_policy(
    args: argparse.Namespace,
    report: Report,
    key: Array,
    env: Environment,
    policy: Policy,
    optimum: Array | float | None = None,
) -> None:
    """Reports the return of `policy` on fresh episodes, beside the `optimum` if that is known."""
    evaluation = evaluate(key, env, policy, episodes=args.eval_episodes)
    mean, error = float(evaluation.mean_return), float(evaluation.standard_error)
    text = f"{mean:.3f} +/- {error:.3f} over {args.eval_episodes:,} fresh episodes"
    if optimum is not None:
        text += f" (optimum {float(optimum):.3f})"
    report.add("return", text, mean_return=mean, standard_error=error, optimal_value=optimum)
