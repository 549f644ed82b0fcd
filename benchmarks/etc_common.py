"""What the benchmarks of Embed to Control share."""

import argparse
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks.common import print_table, timed_python
from jaxrl_bmdp import pomdp

SOLVED_SCORE = 0.95
"""A score is 0 for uniform actions, and 1 for the planner on the true model."""

COLUMNS = (
    "Budget",
    "Solved",
    "Solved from",
    "Score: median (lowest)",
    "Status ok",
    "Ok below 0.7",
    "Truth in the set",
    "CPU seconds",
)


@dataclasses.dataclass
class Run:
    """One seed. `scores` and `contains_truth` have an entry for each round."""

    scores: list[float]
    contains_truth: list[bool]
    seconds: float
    result: pomdp.EtcResult
    confidence: pomdp.ConfidenceSet


def measure_run(
    algorithm: pomdp.Etc, key: jax.Array, env: Any, compute_score: Callable[[Any], float]
) -> Run:
    """Steps through the run that `jb.etc` makes. Only the steps are timed."""
    truth = env.discretised() if isinstance(env, pomdp.LowRank) else env
    state, scores, contains_truth, seconds = algorithm.init(key, env), [], [], 0.0
    for step in range(algorithm.num_steps(env)):
        start_time = time.process_time()
        state = jax.block_until_ready(algorithm.step(state, env))
        seconds += time.process_time() - start_time
        if step < len(state.history.episodes):
            scores.append(compute_score(state.policy))
            contains_truth.append(bool(state.confidence.contains(truth)))
    return Run(scores, contains_truth, seconds, algorithm.result(state, env), state.confidence)


def find_solving_episodes(run: Run) -> float:
    """The episodes from which every round's policy is solved, or infinity if the last is not."""
    unsolved = np.flatnonzero(np.asarray(run.scores) < SOLVED_SCORE)
    first_solved = unsolved[-1] + 1 if unsolved.size else 0
    return np.append(run.result.history.episodes, np.inf)[first_solved]


def format_columns(algorithm: pomdp.Etc, runs: Sequence[Run]) -> Iterator[str]:
    """The entries of `COLUMNS`."""
    scores = np.array([run.scores[-1] for run in runs])
    is_ok = np.array([bool(run.result.status.ok) for run in runs])
    episodes = np.median([find_solving_episodes(run) for run in runs])
    yield f"{algorithm.episodes:,}"
    yield f"{np.sum(scores >= SOLVED_SCORE)} of {len(runs)}"
    yield f"{episodes:,.0f}" if np.isfinite(episodes) else "Never"
    yield f"{np.median(scores):z.3f} ({scores.min():z.3f})"
    yield from (str(is_ok.sum()), str(np.sum(is_ok & (scores < 0.7))))
    yield f"{np.mean([run.contains_truth for run in runs]):.0%}"
    yield f"{np.median([run.seconds for run in runs]):.0f}"


def make_parser(description: str, rows: Sequence[str], seed_count: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=seed_count)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--cold", action="store_true", help="only time whole processes")
    return parser


def print_cold_times(lines: Sequence[str]) -> None:
    """Times command lines as whole processes, with no compilation cache."""
    times = ((line, *timed_python("jaxrl_bmdp", *line.split())) for line in lines)
    print_table(
        ("Command", "Seconds", "Peak MB"),
        ((f"`jaxrl-bmdp {line}`", f"{time:.1f}", f"{size:.0f}") for line, time, size, _ in times),
    )
