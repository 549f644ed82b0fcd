"""Runs `plan` beside SARSOP on `.pomdp` files, as whole processes, and checks the policies.

In `bounds`, SARSOP runs for `--seconds`. `plan` then runs with a timeout that ends its process
within each of `--budgets` seconds. In `returns`, both simulators run the policies from `bounds`.
"""

import argparse
import json
import math
import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import print_table, timed_process, timed_python
from jaxrl_bmdp import pomdp

_EXIT_SECONDS = 1.0
_TRUNCATED_WEIGHT = 1e-4
_TABLE_ROW = re.compile(r"^ *[0-9.]+ +\d+ +\d+ +(\S+) +(\S+) .*$", re.MULTILINE)
_EVALUATION_ROW = re.compile(r"^ *\d+ +(\S+) +\(\s*(\S+), *(\S+)\)", re.MULTILINE)


def format_row(path: Path, program: str, *figures: float) -> tuple[str, ...]:
    seconds, megabytes, lower, upper = figures
    bounds = f"{lower:.3f}", f"{upper:.3f}", f"{upper - lower:.3f}"
    return f"`{path.stem}`", program, f"{seconds:.1f}", f"{megabytes:.0f}", *bounds


def run_sarsop(path: Path, args: argparse.Namespace) -> tuple[str, ...]:
    """Runs `pomdpsol`, whose timeout starts after it has read the file."""
    policy = args.policies / f"{path.stem}-sarsop.policy"
    command = [args.peer / "pomdpsol", path, "--timeout", str(args.seconds), "--output", policy]
    seconds, megabytes, output = timed_process(command)
    lower, upper = map(float, _TABLE_ROW.findall(output)[-1])
    return format_row(path, "SARSOP", seconds, megabytes, lower, upper)


def run_plan(path: Path, *options: object) -> tuple[float, float, dict]:
    seconds, megabytes, output = timed_python("jaxrl_bmdp", "plan", path, "--json", *options)
    return seconds, megabytes, json.loads(output)


def generate_bound_rows(args: argparse.Namespace) -> Iterator[tuple[str, ...]]:
    with ThreadPoolExecutor(args.jobs) as pool:
        peer_rows = list(pool.map(lambda path: run_sarsop(path, args), args.files))
    for path, peer_row in zip(args.files, peer_rows, strict=True):
        yield peer_row
        seconds, _, report = run_plan(path, "--timeout", 0)
        startup_seconds = seconds - report["seconds"]
        for budget in args.budgets:
            timeout = max(budget - startup_seconds - _EXIT_SECONDS, 0)
            output = "--output", args.policies / f"{path.stem}-plan.policy"
            seconds, megabytes, report = run_plan(path, "--timeout", timeout, *output)
            bounds = report["value"], report["upper_bound"]
            yield format_row(path, "`plan`", seconds, megabytes, *bounds)


def generate_return_rows(args: argparse.Namespace) -> Iterator[tuple[str, ...]]:
    """The mean return of each policy in each simulator, with a 95% confidence interval."""
    for path in args.files:
        horizon = math.ceil(math.log(_TRUNCATED_WEIGHT, pomdp.read(path).discount))
        for name, label in (("sarsop", "SARSOP"), ("plan", "`plan`")):
            policy = args.policies / f"{path.stem}-{name}.policy"
            options = "--horizon", horizon, "--eval-episodes", args.episodes, "--json"
            report = json.loads(timed_python("jaxrl_bmdp", "evaluate", path, policy, *options)[2])
            options = "--simLen", horizon, "--simNum", args.episodes, "--policy-file", policy
            command = [args.peer / "pomdpeval", *map(str, options), "--lookahead", "no", path]
            output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            mean, low, high = map(float, _EVALUATION_ROW.findall(output)[-1])
            ours = f"{report['mean_return']:.3f} ± {1.96 * report['standard_error']:.3f}"
            yield f"`{path.stem}`", label, ours, f"{mean:.3f} ± {(high - low) / 2:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=("bounds", "returns"))
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--peer", type=Path, required=True, help="directory of SARSOP's programs")
    parser.add_argument("--policies", type=Path, required=True, help="directory for policy files")
    parser.add_argument("--seconds", type=float, default=60, help="SARSOP's timeout")
    parser.add_argument("--budgets", type=float, nargs="+", default=(12, 60))
    parser.add_argument("--jobs", type=int, default=1, help="SARSOP processes to run at once")
    parser.add_argument("--episodes", type=int, default=1000)
    args = parser.parse_args()
    if args.section == "bounds":
        header = "File", "Program", "Seconds", "Peak MB", "Lower", "Upper", "Gap"
        print_table(header, generate_bound_rows(args))
    else:
        print_table(("File", "Policy", "`evaluate`", "`pomdpeval`"), generate_return_rows(args))


if __name__ == "__main__":
    main()
