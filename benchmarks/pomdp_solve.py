"""`pomdp.solve` on classic `.pomdp` files, memory tasks and noisy locks.

    python -m benchmarks.pomdp_solve DIRECTORY [TASK ...] [--seeds 10]

A score is 0 for uniform actions, and 1 for `pomdp.plan` on the true model, at discount 1. A task
that is not in `TASKS` is read from DIRECTORY/TASK.pomdp, with a horizon of 10. The first seed's
time includes compilation, unless JAX's persistent cache is on.
"""

import argparse
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import struct

import jaxrl_bmdp as jb
from benchmarks import common
from jaxrl_bmdp import pomdp
from jaxrl_bmdp.benchmark.mazes import load_digits
from jaxrl_bmdp.core.memory import release_memory_maps

EVALUATION_EPISODES = 8192


class DigitLock(struct.PyTreeNode):
    """A noisy lock whose three symbols are observed as pictures of handwritten digits."""

    lock: pomdp.Model
    pictures: jax.Array
    horizon: int = struct.field(pytree_node=False)
    num_actions: int = struct.field(pytree_node=False)

    def sample_picture(self, key, symbol):
        index = jax.random.randint(jax.random.fold_in(key, 1), (), 0, self.pictures.shape[1])
        return self.pictures[symbol, index]

    def reset(self, key):
        symbol, state = self.lock.reset(key)
        return self.sample_picture(key, symbol), state

    def step(self, key, state, action):
        symbol, state, reward = self.lock.step(key, state, action)
        return self.sample_picture(key, symbol), state, reward


def make_digit_lock(key):
    """Each seed has its own secret actions and its own three digits."""
    lock = pomdp.noisy_lock(key, horizon=7)
    digits = jax.random.permutation(key, 10)[:3]
    return DigitLock(lock, jax.numpy.asarray(load_digits())[digits], 7, lock.num_actions)


def make_memory_chain(key):
    import gymnax

    return jb.envs.from_gymnax(*gymnax.make("MemoryChain-bsuite"), horizon=6)


class Task(NamedTuple):
    """Without `make_env`, the environment is a file. Without `returns`, they are planned."""

    horizon: int = 10
    steps: int = 300_000
    make_env: Callable | None = None
    returns: tuple[float, float] | None = None


TASKS = {
    "tmaze2": Task(5),
    "loadunload": Task(),
    "heavenhell_1": Task(),
    "4x4": Task(),
    "network": Task(),
    "paint_zmdp_modified": Task(),
    "parr95": Task(),
    "tiger": Task(),
    "memory-chain": Task(6, make_env=make_memory_chain, returns=(0, 1)),
    "lock": Task(9, 9 * 3000, partial(pomdp.noisy_lock, horizon=9), (4**-9, 1)),
    "digit-lock": Task(7, 7 * 30_000, make_digit_lock, (4**-7, 1)),
    "beacons": Task(6, make_env=lambda key: pomdp.beacons()),
    "hallway": Task(30, 3_000_000),
}


ABLATIONS = {
    "exploration": pomdp.SolveConfig(exploring_fraction=0.0),
    "markers": pomdp.SolveConfig(marker_probabilities=(0.0, 0.0)),
}


def compute_return(key, env, policy):
    """The policy's value: exact where the model allows it, and otherwise sampled."""
    if isinstance(env, pomdp.Model):
        return float(pomdp.value(env, policy))
    return float(jb.evaluate(key, env, policy, episodes=EVALUATION_EPISODES).mean_return)


def run_task(name, directory, seeds, **options):
    """One row of the table."""
    task = TASKS.get(name, Task())
    returns, scores, failures, seconds = task.returns, [], [], []
    for seed in seeds:
        env_key, solve_key, evaluation_key = jax.random.split(jax.random.key(seed), 3)
        if task.make_env is None:
            env = pomdp.read(directory / f"{name}.pomdp", horizon=task.horizon, discount=1)
        else:
            env = task.make_env(env_key)
        returns = returns or (
            compute_return(evaluation_key, env, jb.Uniform(env.num_actions)),
            float(pomdp.plan(env).value),
        )
        start_time = time.process_time()
        result = pomdp.solve(solve_key, env, episodes=task.steps // task.horizon, **options)
        jax.block_until_ready(result)
        seconds.append(time.process_time() - start_time)
        gain = compute_return(evaluation_key, env, result.policy) - returns[0]
        scores.append(gain / (returns[1] - returns[0]))
        failures.append(not result.status.ok)
    release_memory_maps()
    return (
        name,
        task.horizon,
        f"{task.steps:,}",
        " ".join(
            f"{score:.2f}{'*' * failed}" for score, failed in zip(scores, failures, strict=True)
        ),
        f"{seconds[0]:.0f}",
        f"{np.median(seconds[1:]):.0f}" if seconds[1:] else "",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="the directory of the .pomdp files")
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help="default: all")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=common.FIRST_SEED)
    parser.add_argument("--without", choices=ABLATIONS, help="a part to turn off")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    header = "Task", "H", "Steps", "Scores (* not ok)", "First CPU s", "Later CPU s", "Peak GB"
    config = ABLATIONS.get(args.without)
    rows = (run_task(name, args.directory, seeds, config=config) for name in args.tasks)
    common.print_table(header, rows)


if __name__ == "__main__":
    main()
