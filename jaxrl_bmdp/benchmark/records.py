"""The results file of a sweep: one line of JSON for each finished run."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import jax

from jaxrl_bmdp.io.archive import PathLike


class Cell(NamedTuple):
    """One method on one task. A `horizon` of None is the task's own."""

    algorithm: str
    environment: str
    horizon: int | None


class Run(NamedTuple):
    """One seed of a cell, with one budget.

    Attributes:
        episodes: Every episode that the method started.
        value: The mean return of its policy.
        seconds: The time of the method alone, with any compilation. Seeds under `vmap` share it.
        baseline: The value that scores 0.
    """

    cell: Cell
    seed: int
    budget: int
    episodes: int
    value: float
    optimum: float
    solved: bool
    seconds: float
    baseline: float = 0.0

    @property
    def score(self) -> float:
        """0 for the baseline, and 1 for the optimum."""
        gain = self.optimum - self.baseline
        return (self.value - self.baseline) / gain if gain > 0 else float(self.solved)


def _parse_run(line: str) -> Run:
    fields = json.loads(line)
    cell = Cell(*(fields[name] for name in Cell._fields))
    return Run(cell, **{name: fields[name] for name in Run._fields[1:] if name in fields})


def _is_truncated(line: str) -> bool:
    """Whether the last line of a file is the start of a run whose writing was interrupted."""
    return line.startswith("{") and line.count("{") != line.count("}")


def read_runs(path: PathLike) -> list[Run]:
    """The finished runs in a results file, which need not exist."""
    lines = Path(path).read_text("utf-8-sig").split("\n") if Path(path).exists() else [""]
    runs = []
    for number, line in enumerate(lines[:-1] if _is_truncated(lines[-1]) else lines, 1):
        try:
            runs += [_parse_run(line)] if line.strip() else []
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"line {number} of {path} is not a run: {error!r}") from error
    return runs


def append_run(path: PathLike, run: Run) -> None:
    """Appends `run`, with the versions and the hardware, in place of any truncated last line."""
    machine = {
        "versions": {name: version(name) for name in ("jax", "flax", "optax")},
        "hardware": f"{jax.devices()[0].device_kind}, {platform.machine()}, {os.cpu_count()} cores",
    }
    fields = run._asdict()
    line = json.dumps(fields.pop("cell")._asdict() | fields | machine)
    with Path(path).open("a+b") as file:
        file.seek(0)
        last_line = file.read().rpartition(b"\n")[2]
        if _is_truncated(last_line.decode("utf-8-sig")):
            file.truncate(file.tell() - len(last_line))
        elif last_line:
            line = "\n" + line
        file.write(f"{line}\n".encode())
