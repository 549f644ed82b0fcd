"""Searches, for each seed of each cell, for the smallest budget that solves the task."""

import itertools
import math
import pkgutil
import time
from collections.abc import Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp import envs
from jaxrl_bmdp.benchmark.methods import METHODS, Method
from jaxrl_bmdp.benchmark.records import Cell, Run, append_run, read_runs
from jaxrl_bmdp.benchmark.tasks import SUITES, TASKS, Task
from jaxrl_bmdp.core import sharding
from jaxrl_bmdp.core.memory import release_memory_maps
from jaxrl_bmdp.core.validation import check_size
from jaxrl_bmdp.io.archive import PathLike

FIRST_SEED = 1000
"""Defaults were tuned on seeds below 100. Figures are reported on seeds from here up."""

_SECONDS_PER_SEED = 900


def choose_budget(method: Method, runs: Sequence[Run], resolution: float) -> int | None:
    """The next budget for a seed with these `runs`, or None if its search is over.

    The search tries `method.budgets` until one solves the task. It then bisects, until a budget
    that failed is within the factor `resolution` of one that did not.
    """
    solved = min((run.budget for run in runs if run.solved), default=math.inf)
    failed = max((run.budget for run in runs if run.budget < solved), default=0)
    if solved == math.inf:
        return next((budget for budget in method.budgets if budget > failed), None)
    if not failed:
        half = int(solved // 2)
        return half if half >= (method.min_budget or method.budgets[0]) else None
    middle = max(math.isqrt(int(solved) * failed), failed + 1)
    return middle if solved > max(resolution * failed, middle) else None


def _resolve_name[T](name: str, registry: Mapping[str, T], expected: type[T]) -> T:
    """The entry of `registry`, or the object that a name like `module:name` refers to."""
    if name not in registry and ":" not in name:
        raise ValueError(f"{name!r} is neither one of {', '.join(registry)} nor like module:name")
    try:
        resolved = registry[name] if name in registry else pkgutil.resolve_name(name)
    except AttributeError as error:
        raise ValueError(f"cannot resolve {name!r}: {error}") from error
    if not isinstance(resolved, expected):
        raise TypeError(f"{name!r} must be a {expected.__name__}, but is {resolved!r}")
    return resolved


def _resolve_names[T](
    names: Sequence[str] | Mapping[str, T], registry: Mapping[str, T], expected: type[T]
) -> dict[str, T]:
    registry = names if isinstance(names, Mapping) else registry
    return {name: _resolve_name(name, registry, expected) for name in names}


def _run_seeds(
    method: Method, task: Task, cell: Cell, budget: int, seeds: Sequence[int], vmap: bool
) -> list[Run]:
    """Runs one budget. Without `vmap` there is one seed."""

    def learn(key: Array) -> tuple:
        env_key, learner_key, evaluation_key = jax.random.split(key, 3)
        env, optimum = task.sample(env_key, cell.horizon)
        env = envs.tabular(env) if method.tabular and isinstance(env, envs.BlockMDP) else env
        start_time = time.perf_counter()
        policy, episodes = jax.block_until_ready(method.run(learner_key, env, budget))
        seconds = time.perf_counter() - start_time
        value = task.measure_value(evaluation_key, env, policy)
        baseline = task.measure_baseline(evaluation_key, env, optimum)
        return episodes, value, optimum, baseline, seconds

    keys = jnp.stack([jax.random.key(seed) for seed in seeds])
    if vmap:
        start_time = time.perf_counter()
        *columns, _ = jax.block_until_ready(sharding.sweep(learn, keys))
        seconds = (time.perf_counter() - start_time) / len(seeds)
        rows = [(*row, seconds) for row in zip(*columns, strict=True)]
    else:
        rows = [learn(keys[0])]
    runs = []
    for seed, (episodes, *numbers) in zip(seeds, rows, strict=True):
        value, optimum, baseline, seconds = (float(f"{number:.6g}") for number in numbers)
        is_solved = value - baseline >= task.threshold * (optimum - baseline)
        runs += [
            Run(cell, seed, budget, int(episodes), value, optimum, is_solved, seconds, baseline)
        ]
    return runs


def _search_cell(
    path: PathLike,
    method: Method,
    task: Task,
    cell: Cell,
    *,
    seeds: range,
    timeout: float,
    resolution: float,
    vmap: bool,
) -> list[Run]:
    """Continues the search of every seed, smallest budget first, and returns all their runs."""
    deadline = time.monotonic() + timeout
    runs = [run for run in read_runs(path) if run.cell == cell and run.seed in seeds]
    while time.monotonic() < deadline:
        budgets = {
            seed: choose_budget(method, [run for run in runs if run.seed == seed], resolution)
            for seed in seeds
        }
        if (budget := min(filter(None, budgets.values()), default=None)) is None:
            break
        pending = [seed for seed in seeds if budgets[seed] == budget]
        for run in _run_seeds(method, task, cell, budget, pending if vmap else pending[:1], vmap):
            append_run(path, run)
            runs.append(run)
    return runs


def run_sweep(
    results: PathLike,
    *,
    algorithms: Sequence[str] | Mapping[str, Method] = ("solve", "true-states"),
    environments: Sequence[str] | Mapping[str, Task] = ("lock",),
    horizons: Sequence[int] = (),
    seeds: int = 5,
    limit: float | None = None,
    resolution: float = 1.25,
    vmap: bool = False,
) -> list[Run]:
    """Finds the episodes that each method needs to solve each task.

    Each run is appended to the file `results` as it ends, and is never repeated, so the same call
    continues after an interruption.

    Args:
        algorithms: Names of built-in methods, or names like module:name. In Python it may also be
            a dict of your own.
        environments: The same for tasks. The name of a suite stands for its tasks.
        horizons: Horizons to try in place of each task's own.
        seeds: The number of seeds, from 1000 up.
        limit: The seconds after which a cell starts no more runs; by default 900 a seed. With 0,
            the stored runs are only reported.
        resolution: The search ends when it knows the budget to within this factor.
        vmap: Whether seeds with the same budget run as one batch, split over all devices. The
            tasks must be traceable.

    Returns:
        The runs of these cells and seeds, old and new.
    """
    if isinstance(algorithms, str) or isinstance(environments, str):
        raise TypeError("algorithms and environments must be lists of names, not single strings")
    if not resolution >= 1:
        raise ValueError(f"resolution must be at least 1, but is {resolution}")
    if not isinstance(environments, Mapping):
        environments = [task for name in environments for task in SUITES.get(name, [name])]
    methods = _resolve_names(algorithms, METHODS, Method)
    tasks = _resolve_names(environments, TASKS, Task)
    checked: list[int | None] = [check_size("horizons", horizon) for horizon in horizons]
    search = partial(
        _search_cell,
        seeds=range(FIRST_SEED, FIRST_SEED + check_size("seeds", seeds)),
        timeout=_SECONDS_PER_SEED * seeds if limit is None else limit,
        resolution=resolution,
        vmap=vmap,
    )
    runs = []
    for task, horizon, method in itertools.product(tasks, checked or [None], methods):
        runs += search(results, methods[method], tasks[task], Cell(method, task, horizon))
        release_memory_maps()
    return runs
