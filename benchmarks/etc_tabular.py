"""Tabular Embed to Control: scores, an ablation of the confidence set, and the mixture's gap."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxrl_bmdp as jb
from benchmarks.common import print_table, seeds
from benchmarks.etc_common import (
    COLUMNS,
    Run,
    format_columns,
    make_parser,
    measure_run,
    print_cold_times,
)
from jaxrl_bmdp import pomdp


def compute_prize_reward(obs: jax.Array) -> jax.Array:
    return obs == 2


LOCK = pomdp.Etc(num_states=3, num_symbols=3, episodes=60_000)
ROWS: dict[str, tuple[Callable[[jax.Array], pomdp.Model], pomdp.Etc]] = {
    "tiger": (lambda _: pomdp.tiger(), pomdp.Etc(2, 2, episodes=5000)),
    "overcomplete": (lambda _: pomdp.overcomplete(), pomdp.Etc(4, 2, episodes=5000)),
    "short-lock": (partial(pomdp.noisy_lock, horizon=7), LOCK.replace(episodes=6000)),
    "lock": (pomdp.noisy_lock, LOCK),
    "known-reward": (pomdp.noisy_lock, LOCK.replace(reward=compute_prize_reward)),
    "zero-radius": (pomdp.noisy_lock, LOCK.replace(radius=0.0)),
}
PLOTTED_ROWS = "tiger", "overcomplete", "lock"


def measure_seed(algorithm: pomdp.Etc, key: jax.Array, env: pomdp.Model) -> tuple[Run, np.ndarray]:
    """A run, and the score of its mixture after each round."""
    best, uniform = pomdp.plan(env).value, pomdp.value(env, jb.Uniform(env.num_actions))

    def compute_score(policy: Any) -> float:
        return float((pomdp.value(env, policy) - uniform) / (best - uniform))

    run = measure_run(algorithm, key, env, compute_score)
    policies, weights = run.result.mixture.policies, np.asarray(run.result.mixture.weights)
    scores = [compute_score(jb.take(policies, index)) for index in range(len(weights))]
    return run, np.cumsum(scores * weights) / np.cumsum(weights)


def plot_mixture_gaps(curves: dict[str, tuple[Any, np.ndarray]], path: Path) -> None:
    from matplotlib import pyplot

    figure, ax = pyplot.subplots(figsize=(6, 4), layout="constrained")
    for name, (episodes, scores) in curves.items():
        ax.loglog(episodes, 1 - scores, marker=".", label=name)
    limits = np.array([50, 60_000])
    ax.loglog(limits, 3 / np.sqrt(limits), "k--", linewidth=1, label="slope -1/2")
    ax.set(xlabel="episodes", ylabel="1 - the mixture's score")
    ax.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = make_parser(__doc__, list(ROWS), seed_count=10)
    parser.add_argument("--figure", type=Path, help="plot the mixture's gap to this file")
    args = parser.parse_args()
    if args.cold:
        return print_cold_times(["etc noisy-lock --episodes 60000"])
    curves = {}

    def format_row(name: str) -> tuple[str, ...]:
        make_env, algorithm = ROWS[name]
        measured = [
            measure_seed(algorithm, key, make_env(env_key)) for env_key, key, _ in seeds(args.seeds)
        ]
        runs, mixture_scores = zip(*measured, strict=True)
        mean_scores = np.mean(mixture_scores, axis=0)
        if name in PLOTTED_ROWS:
            curves[name] = runs[0].result.history.episodes, mean_scores
        return name, *format_columns(algorithm, runs), f"{mean_scores[-1]:z.2f}"

    print_table(("Problem", *COLUMNS, "Mixture's score"), map(format_row, args.rows))
    if args.figure:
        plot_mixture_gaps(curves, args.figure)


if __name__ == "__main__":
    main()
