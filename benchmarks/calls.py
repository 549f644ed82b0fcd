"""The calls that `benchmarks.speed` times. Each is timed in a process of its own.

`python -m benchmarks.calls NAME SIZE [BATCH]` times one, and prints its figures as JSON.
"""

import importlib.util
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

import jaxrl_bmdp as jb
from benchmarks.common import FIRST_SEED, seeds, timed


class Call(NamedTuple):
    """`prepare(size)` gives the function of a key that is timed. `command` takes the same size."""

    prepare: Callable
    unit: str
    sizes: tuple[int, int]
    command: str | None = None
    is_traceable: bool = True


def make_lock(horizon):
    return jb.envs.comb_lock(jax.random.key(FIRST_SEED), horizon=horizon)


def prepare_lock_run(learner, horizon, tabular=False, **options):
    env = jb.envs.tabular(make_lock(horizon)) if tabular else make_lock(horizon)
    return lambda key: learner(key, env, num_states=3, **options)


def prepare_solve(horizon):
    return partial(jb.solve, env=make_lock(horizon))


def prepare_seeds(horizon, count, vmap):
    """`solve` on the same `count` keys, as one compiled batch or as plain calls."""
    learn = prepare_solve(horizon)
    learn_all = jax.jit(jax.vmap(learn)) if vmap else lambda keys: [learn(key) for key in keys]
    return lambda key: learn_all(jax.random.split(key, count))


def prepare_psdp(horizon):
    cover = prepare_lock_run(jb.musik_comp, horizon, samples=1000)(jax.random.key(0)).cover
    return prepare_lock_run(partial(jb.psdp, cover=cover), horizon, samples=1000)


def prepare_offline(episodes):
    env = jb.envs.comb_lock(jax.random.key(FIRST_SEED), horizon=4, num_actions=3)
    logged = jb.rollout(jax.random.key(0), env, jb.Uniform(3), episodes=episodes)
    return lambda key: jb.solve_offline(key, logged, num_actions=3)


def prepare_etc(make_env, episodes, **sizes):
    env = make_env()
    return lambda key: jb.etc(key, env, num_states=3, episodes=episodes, **sizes)


def prepare_plan(horizon):
    """The start is made to depend on the key, so that `vmap` has a batch of models to plan on."""
    model = jb.pomdp.noisy_lock(jax.random.key(FIRST_SEED), horizon=horizon)
    return lambda key: jb.pomdp.plan(model.replace(start=model.start + 0 * jax.random.uniform(key)))


def prepare_read(states):
    rng, directory = np.random.default_rng(FIRST_SEED), tempfile.TemporaryDirectory()
    model = jb.pomdp.make_model(
        start=np.eye(states)[0],
        transitions=rng.dirichlet(np.ones(states), (5, states)),
        emissions=rng.dirichlet(np.ones(20), (5, states)),
        rewards=rng.normal(size=(5, states)),
        horizon=5,
    )
    jb.pomdp.write(Path(directory.name, "dense.pomdp"), model)
    return lambda key: jb.pomdp.read(Path(directory.name, "dense.pomdp"), horizon=5)


def prepare_evaluate(make_env, episodes):
    env = make_env()
    return lambda key: jb.evaluate(key, env, jb.Uniform(env.num_actions), episodes=episodes)


def make_deep_sea():
    import gymnax

    return jb.envs.from_gymnax(*gymnax.make("DeepSea-bsuite", size=20), horizon=20)


def make_frozen_lake():
    import gymnasium

    return jb.envs.from_gymnasium(lambda: gymnasium.make("FrozenLake-v1"), horizon=20)


def make_cover_call(learner, sizes, **options):
    command = f"{learner.__name__.replace('_', '-')} comb-lock --samples 1000 --horizon"
    return Call(partial(prepare_lock_run, learner, samples=1000, **options), "H", sizes, command)


make_noisy_lock = partial(jb.pomdp.noisy_lock, jax.random.key(FIRST_SEED))
CALLS = {
    "solve": Call(prepare_solve, "H", (10, 100), "solve comb-lock --horizon"),
    "solve_offline": Call(prepare_offline, "episodes", (2000, 20_000)),
    "musik": make_cover_call(jb.musik, (5, 25)),
    "musik_comp": make_cover_call(jb.musik_comp, (10, 100)),
    "musik_tab": make_cover_call(jb.musik_tab, (5, 25), tabular=True),
    "psdp": Call(prepare_psdp, "H", (10, 100), "psdp comb-lock --samples 1000 --horizon"),
    "homer": make_cover_call(jb.homer, (10, 100)),
    "briee": Call(
        lambda episodes: prepare_lock_run(jb.briee, 12, episodes=episodes),
        "episodes",
        (2400, 24_000),
        "briee comb-lock --horizon 12 --episodes",
    ),
    "lsvi_ucb": Call(
        lambda episodes: prepare_lock_run(jb.lsvi_ucb, 12, tabular=True, episodes=episodes),
        "episodes",
        (2400, 24_000),
    ),
    "etc, tabular": Call(
        partial(prepare_etc, make_noisy_lock, num_observations=3),
        "episodes",
        (6000, 60_000),
        "etc noisy-lock --episodes",
    ),
    "etc, low-rank": Call(
        partial(prepare_etc, jb.pomdp.beacons), "episodes", (5000, 50_000), "etc beacons --episodes"
    ),
    "pomdp.solve": Call(
        lambda episodes: partial(jb.pomdp.solve, env=make_noisy_lock(), episodes=episodes),
        "episodes",
        (3000, 30_000),
        "pomdp-solve noisy-lock --episodes",
    ),
    "pomdp.plan": Call(prepare_plan, "H", (9, 90), "plan noisy-lock --horizon"),
    "pomdp.read": Call(prepare_read, "states", (30, 300), is_traceable=False),
    "evaluate": Call(
        partial(prepare_evaluate, partial(make_lock, 100)), "episodes", (1000, 100_000)
    ),
    "from_gymnax": Call(partial(prepare_evaluate, make_deep_sea), "episodes", (1000, 100_000)),
    "from_gymnasium": Call(partial(prepare_evaluate, make_frozen_lake), "episodes", (1000, 10_000)),
}
if importlib.util.find_spec("gymnax") is None:  # It has no release for Python 3.15.
    del CALLS["from_gymnax"]


class RepeatedEmission(struct.PyTreeNode):
    """Several independent observations of the state, concatenated."""

    inner: jb.envs.Emission
    count: int = struct.field(pytree_node=False)

    def init(self, key):
        return self.inner.init(key)

    def emit(self, key, memory, state, layer):
        keys = jax.random.split(key, self.count)
        observations = jax.vmap(lambda key: self.inner.emit(key, memory, state, layer)[0])(keys)
        return observations.ravel(), memory


BASE_SIZES = {"horizon": 20, "states": 3, "actions": 10, "observation size": 32, "samples": 1000}


def prepare_scaled_run(learner, name, factor):
    """A run on the lock, with one of `BASE_SIZES` multiplied. States and actions need samples."""
    sizes = {each: size * factor ** (each == name) for each, size in BASE_SIZES.items()}
    horizon, states, actions, width, samples = sizes.values()
    shape = {"horizon": horizon, "good_states": states - 1, "num_actions": actions}
    env = jb.envs.comb_lock(jax.random.key(FIRST_SEED), **shape)
    if (count := width // BASE_SIZES["observation size"]) > 1:
        env = env.replace(emission=RepeatedEmission(env.emission, count))
    samples *= factor if name in ("states", "actions") else 1
    budget = {} if learner is jb.solve else {"samples": samples}
    return lambda key: learner(key, env, num_states=states, **budget)


PIXEL_TASKS = {"digit-maze": 8000, "pixel-door-key": 8000}


def prepare_task(name):
    env = jb.benchmark.TASKS[name].sample(jax.random.key(FIRST_SEED))[0]
    return lambda key: jb.solve(key, env, episodes=PIXEL_TASKS[name])


PREPARE = {
    **{name: call.prepare for name, call in CALLS.items()},
    **{f"solve {name}": partial(prepare_scaled_run, jb.solve, name) for name in BASE_SIZES},
    **{
        f"musik_comp {name}": partial(prepare_scaled_run, jb.musik_comp, name)
        for name in BASE_SIZES
    },
    **{name: lambda _, name=name: prepare_task(name) for name in PIXEL_TASKS},
    "16 plain seeds": partial(prepare_seeds, count=16, vmap=False),
    "16 vmapped seeds": partial(prepare_seeds, count=16, vmap=True),
    "256 vmapped seeds": partial(prepare_seeds, count=256, vmap=True),
}


def measure_union(spans):
    """The length of the union of (start, end) intervals, which may be nested."""
    total = covered_until = 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, covered_until), 0)
        covered_until = max(covered_until, end)
    return total


def measure_call(name, size, batch=0):
    """The seconds of a first call, and the median of later ones: up to five, within 5 seconds.

    The first key is repeated, because another may take a branch that is not compiled yet. The
    seconds of tracing, lowering and compiling are also given alone.
    """
    function = PREPARE[name](size)
    keys = jnp.stack([keys[1] for keys in seeds(5 * max(batch, 1))])
    if batch:
        function, keys = jax.jit(jax.vmap(function)), keys.reshape(-1, batch)
    spans = []
    jax.monitoring.register_event_time_span_listener(lambda _, *span, **__: spans.append(span))
    (result, cold), warm = timed(function, keys[0]), []
    compiling = measure_union(spans)
    for key in keys:
        if sum(warm) < 5:
            warm.append(timed(function, key)[1])
    episodes = int(np.sum(getattr(result, "episodes", 0)))
    is_ok = bool(np.all(result.status.ok)) if hasattr(result, "status") else True
    seconds = {"cold": cold, "compiling": compiling, "warm": statistics.median_low(warm)}
    return seconds | {"episodes": episodes, "is_ok": is_ok}


if __name__ == "__main__":
    print(json.dumps(measure_call(sys.argv[1], *map(int, sys.argv[2:]))))
