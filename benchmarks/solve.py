"""How well `solve` does within a budget, with one set of defaults.

Run as `python -m benchmarks.solve NAME ... [--seeds N]`, where a name is a case or a section.
Each run prints one line of JSON, and the table follows. A score is 0 for the best of uniform and
constant actions, and 1 for the optimum. "Solved from" is the episode count of the first stage whose
policy scores 0.95, as a bisection over the stages finds it.
"""

import argparse
import bisect
import json
import math
import resource
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxrl_bmdp as jb
from benchmarks.common import FIRST_SEED, print_table, timed
from jaxrl_bmdp.benchmark import SUITES, TASKS, Task, locks, mazes
from jaxrl_bmdp.block.solve.solution import CodePolicy
from jaxrl_bmdp.core.memory import release_memory_maps


def solve_in_stages(key, env, **options):
    """What `solve` returns and, for a `BlockMDP`, the episodes and the policy of each stage."""
    algorithm, stages = jb.Solve(**options), []
    state = algorithm.init(key, env)
    while not algorithm.is_finished(state):
        state = algorithm.step(state, env)
        if isinstance(env, jb.envs.BlockMDP):
            policy = CodePolicy(state.tables.encoder, state.tables.plans[0])
            stages.append((int(state.episodes), policy))
    return algorithm.result(state, env), stages


class Case(NamedTuple):
    """A task, and the budget and the options of the learner."""

    task: Task
    episodes: int | None = None
    options: dict[str, Any] = {}  # noqa: RUF012
    learn: Callable = solve_in_stages


def solve_from_log(key, env, episodes):
    """`solve_offline` on uniformly random episodes."""
    log_key, key = jax.random.split(key)
    logged = jb.rollout(log_key, env, jb.Uniform(env.num_actions), episodes=episodes)
    return jb.solve_offline(key, logged, num_actions=env.num_actions), []


def make_disguised_lock(key, noise=0.1, open_layer=None, scale=1.0, **disguise):
    """The lock of H = 25, with odd observations, or a layer in which every action is right."""
    env = jb.envs.comb_lock(key, horizon=25, noise=noise)
    if open_layer is not None:
        transitions = env.model.transitions.at[open_layer, :2].set(env.model.start)
        rewards = env.model.rewards.at[open_layer].set(0)
        env = env.replace(model=env.model.replace(transitions=transitions, rewards=rewards))
    emission = locks.Transformed(env.emission, scale * jnp.eye(32)[None], **disguise)
    return env.replace(emission=emission)


def make_hidden_corridors(key):
    """Only the first action tells apart the corridors, which look different in each layer."""
    return locks.rotate_layers(key, locks.make_corridors(key, 3, nonlinear=True))


def make_disguised_case(num_states=None, **disguise):
    return Case(Task(partial(make_disguised_lock, **disguise)), None, {"num_states": num_states})


THRESHOLD = 0.95
BUDGETS = {
    "rotated": 20_000,
    "cliff-walking": 500,
    "taxi": 1500,
    "frozen-lake": 5000,
    "door-key-5": 2000,
    "door-key-8": 60_000,
    "four-rooms": 1500,
    "deep-sea": 3000,
    "nine-mazes": 1000,
    "digit-maze": 8000,
    "digit-maze-slip": 20_000,
    "pixel-door-key": 8000,
    "pixel-door-key-slip": 20_000,
}
OFFLINE_MAZES = Task(partial(mazes.make_nine_mazes, random_starts=True))
HARD_LOCK = TASKS["nonlinear-distractors"]
SECTIONS = {
    **{
        suite: {name: Case(TASKS[name], BUDGETS.get(name)) for name in names}
        for suite, names in SUITES.items()
    },
    "variants": {
        "lock-4000": Case(TASKS["lock"], 4000),
        "offline-mazes": Case(OFFLINE_MAZES, 333, learn=solve_from_log),
    },
    "robustness": {
        "loose-bound": make_disguised_case(num_states=12),
        "noisier": make_disguised_case(noise=0.15),
        "scaled": make_disguised_case(scale=1000.0),
        "shifted": make_disguised_case(shift=100.0),
        "open-layer": make_disguised_case(open_layer=12),
        "tight-bound": make_disguised_case(num_states=1),
        "pure-noise": make_disguised_case(scale=0.0, noise_scale=1.0),
    },
    "ablation": {
        "shared": Case(TASKS["door-key-5"], 500),
        "unshared": Case(TASKS["door-key-5"], 500, {"share_layers": False}),
        "hard-lock": Case(HARD_LOCK, 6000),
        "hard-lock-no-network": Case(HARD_LOCK, 6000, {"gradients": False}),
        "multi-step": Case(Task(make_hidden_corridors), 6000),
        "one-step": Case(Task(make_hidden_corridors), 6000, {"multi_step": False}),
    },
}
CASES = {name: case for section in SECTIONS.values() for name, case in section.items()}


def get_encoder_kind(solution):
    encoder = solution.policy.encoder
    return "exact" if encoder.is_exact else "network" if encoder.is_trained else "linear"


def measure_run(name, seed, true_states=False, budget_scale=1.0):
    """One run's figures. With `true_states`, the learner sees a `BlockMDP`'s states."""
    case, (env_key, key, evaluation_key) = CASES[name], jax.random.split(jax.random.key(seed), 3)
    env, optimum = case.task.sample(env_key)
    env = jb.envs.tabular(env) if true_states else env
    budget = case.episodes and int(case.episodes * budget_scale)
    (solution, stages), seconds = timed(case.learn, key, env, episodes=budget, **case.options)

    baseline = case.task.measure_baseline(evaluation_key, env, optimum)

    def compute_score(policy, env=env):
        value = case.task.measure_value(evaluation_key, env, policy)
        return float((value - baseline) / (optimum - baseline))

    score = compute_score(solution.policy)
    if isinstance(getattr(env, "emission", None), mazes.DigitPairs):
        unseen = env.replace(emission=env.emission.replace(digits=mazes.load_digits(True)))
        score = min(score, compute_score(solution.policy, unseen))
    first = bisect.bisect(stages, False, key=lambda stage: compute_score(stage[1]) >= THRESHOLD)
    return {
        "task": name + " (true states)" * true_states,
        "budget": budget,
        "seed": seed,
        "score": round(score, 4),
        "solved_from": stages[first][0] if first < len(stages) else math.inf,
        "status": jb.Code(int(solution.status.code)).name,
        "episodes": int(solution.episodes),
        "encoder": get_encoder_kind(solution),
        "codes": int(solution.policy.encoder.code_count),
        "seconds": round(seconds, 1),
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def summarize_runs(runs):
    """One row for each task and budget."""
    groups = defaultdict(list)
    for run in runs:
        groups[run["task"], run["budget"]].append(run)
    for (name, budget), group in groups.items():
        column = {key: [run[key] for run in group] for key in group[0]}
        yield [
            f"`{name}`",
            f"{budget:,}" if budget else "None",
            f"{sum(score >= THRESHOLD for score in column['score'])} of {len(group)}",
            f"{min(column['score']):.3f}",
            column["status"].count("OK"),
            f"{max(column['episodes']):,}",
            f"{statistics.median_low(column['solved_from']):,}",
            ", ".join(sorted(set(column["encoder"]))),
            column["seconds"][0],
        ]


HEADER = (
    "Task",
    "Budget",
    "Score 0.95",
    "Worst",
    "Ok",
    "Most episodes",
    "Solved from",
    "Encoder",
    "First, s",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*SECTIONS, *CASES], metavar="NAME")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--true-states", action="store_true", help="show the learner the states")
    parser.add_argument("--budget-scales", type=float, nargs="+", default=[1.0])
    args = parser.parse_args()
    runs = []
    for name in (case for each in args.names for case in SECTIONS.get(each, [each])):
        for scale in args.budget_scales:
            for seed in range(args.first_seed, args.first_seed + args.seeds):
                runs.append(measure_run(name, seed, args.true_states, scale))
                print(json.dumps(runs[-1]), flush=True)
                release_memory_maps()
    print_table(HEADER, summarize_runs(runs))
