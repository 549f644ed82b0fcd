"""What the benchmark scripts share: reporting seeds, Markdown tables and timers."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxrl_bmdp.benchmark.sweep import FIRST_SEED

AUTHORS_BUDGETS = {25: (65_000, 8000), 50: (300_000, 20_000), 100: (1_010_000, 200_000)}
"""The episodes of MusIK.comp and of PSDP in the authors' code, for each horizon of the lock."""


def seeds(count: int) -> Iterator[jax.Array]:
    """For each reporting seed, three keys: for the environment, the learner and the evaluation."""
    for seed in range(FIRST_SEED, FIRST_SEED + count):
        yield jax.random.split(jax.random.key(seed), 3)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints a Markdown table, each row as soon as it is ready."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def timed(function: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, float]:
    """The result of a call, and the seconds until it was ready."""
    start_time = time.perf_counter()
    result = jax.block_until_ready(function(*args, **options))
    return result, time.perf_counter() - start_time


def timed_process(
    command: Sequence[str], may_fail: bool = False, **options: Any
) -> tuple[float, float, str]:
    """The seconds, peak megabytes and output of a whole process.

    It must succeed, unless it `may_fail` and has printed its report.
    """
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status and not (may_fail and output):
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command, output)
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024, output


def timed_python(
    *arguments: Any, cache: str | None = None, **options: Any
) -> tuple[float, float, str]:
    """The same for `python -m`, with no compilation cache but the directory given."""
    settings = {"JAX_ENABLE_COMPILATION_CACHE": str(bool(cache))}
    settings |= {"JAX_COMPILATION_CACHE_DIR": cache} if cache else {}
    command = [sys.executable, "-m", *map(str, arguments)]
    return timed_process(command, env=os.environ | settings, **options)


def chosen_sections(parser: argparse.ArgumentParser, *sections: Callable) -> tuple[list, Any]:
    """Parses the command line. Returns the sections that it names, or all, and its options."""
    known = {section.__name__: section for section in sections}
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(known)}; default: all")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(known):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    return [known[name] for name in args.sections or known], args
