"""Reads and plans on a directory of `.pomdp` files, against the values in its `VALUES.tsv`."""

import argparse
import csv
import itertools
import math
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import print_table, timed, timed_python
from jaxrl_bmdp import pomdp


def summarise_file(directory: Path, name: str, rows: list[dict[str, str]]) -> tuple[str, ...]:
    """A file's longest horizon, with the worst error and times over all of its horizons."""
    errors, exact, read_times, plan_times = [], [], [], []
    for row in rows:
        model, read_seconds = timed(
            pomdp.read, directory / name, horizon=int(row["horizon"]), discount=1
        )
        result, plan_seconds = timed(pomdp.plan, model)
        expected = float(row["value"])
        errors.append(abs(float(result.value) - expected) / (abs(expected) or 1))
        exact.append(result.exact)
        read_times.append(read_seconds)
        plan_times.append(plan_seconds)
    sizes = f"{model.num_states}, {model.num_actions}, {model.num_observations}"
    figures = f"{max(errors):.0e}", f"{max(read_times):.3f}", f"{max(plan_times):.3f}"
    return f"`{name}`", sizes, str(model.horizon), f"{sum(exact)} of {len(rows)}", *figures


def time_peer(program: str, path: Path, horizon: str, timeout: float) -> float:
    """How long pomdp-solve takes: infinity past `timeout`, and NaN if it cannot read the file."""
    with tempfile.TemporaryDirectory() as directory:
        command = [program, "-pomdp", path, "-horizon", horizon, "-discount", "1", "-o", "solved"]
        options = {"cwd": directory, "timeout": timeout, "capture_output": True}
        try:
            run, seconds = timed(subprocess.run, command, **options)
        except subprocess.TimeoutExpired:
            return math.inf
    return math.nan if run.returncode else seconds


def generate_peer_rows(
    directory: Path, rows: list[dict[str, str]], program: str, timeout: float
) -> Iterator:
    """The rows on which pomdp-solve takes over a second, up to the first of a file to time out."""
    for name, file_rows in itertools.groupby(rows, lambda row: row["file"]):
        for horizon in (row["horizon"] for row in file_rows):
            peer_seconds = time_peer(program, directory / name, horizon, timeout)
            if peer_seconds > 1:
                start_time = time.perf_counter()
                float(
                    pomdp.plan(pomdp.read(directory / name, horizon=int(horizon), discount=1)).value
                )
                plan_seconds = time.perf_counter() - start_time
                options = "--horizon", horizon, "--discount", 1
                process_seconds = timed_python("jaxrl_bmdp", "plan", directory / name, *options)[0]
                peer_text = (
                    f"{peer_seconds:.1f}" if peer_seconds < timeout else f"over {timeout:.0f}"
                )
                yield (
                    f"`{name}`",
                    horizon,
                    peer_text,
                    f"{plan_seconds:.2f}",
                    f"{process_seconds:.1f}",
                )
            if peer_seconds == math.inf:
                break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--peer", help="the path of pomdp-solve, to time beside the planner")
    parser.add_argument(
        "--timeout", type=float, default=15, help="seconds for each run of the peer"
    )
    args = parser.parse_args()
    directory = args.directory.resolve()
    with (directory / "VALUES.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    files = itertools.groupby(rows, lambda row: row["file"])
    print_table(
        ("File", "S, A, O", "Horizon", "Exact", "Relative error", "Read, s", "Plan, s"),
        (summarise_file(directory, name, list(file_rows)) for name, file_rows in files),
    )
    largest = max(directory.glob("*.pomdp"), key=lambda path: path.stat().st_size)
    seconds, megabytes, _ = timed_python("jaxrl_bmdp", "plan", largest, "--horizon", 1)
    print(f"A whole process that reads {largest.name}: {seconds:.1f} s and {megabytes:.0f} MB\n")
    if args.peer:
        header = "File", "Horizon", "pomdp-solve, s", "Read and plan, s", "Whole command, s"
        print_table(header, generate_peer_rows(directory, rows, args.peer, args.timeout))


if __name__ == "__main__":
    main()
