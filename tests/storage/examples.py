"""The runs behind the fixtures. Commit 7d3a37c wrote those in `format-2/`, and c464a78 the others.

To add one, run `python PATH/TO/examples.py NAME ...` with that commit's package on `PYTHONPATH`.
A result fixture contains a result, observations, and the actions that the result took on them.
"""

import contextlib
import shutil
import sys
import types
import zipfile
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxrl_bmdp as jb

FIXTURES = Path(__file__).with_name("fixtures")
CHECKPOINTS = FIXTURES / "checkpoints"


class OwnDecoder(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(self.outputs)(nn.tanh(nn.Dense(6)(obs)))


def make_lock(key):
    return jb.envs.comb_lock(key, horizon=3, num_actions=3)


def make_tabular_lock(key):
    return jb.envs.tabular(make_lock(key))


def make_plain_lock(key):
    lock = make_tabular_lock(key)
    return types.SimpleNamespace(horizon=3, num_actions=3, reset=lock.reset, step=lock.step)


def make_maze(key):
    return jb.envs.pixel_world(key, horizon=3, layout=("S.", ".G"), distractors=0)


def make_tiger(key):
    return jb.pomdp.tiger(horizon=3)


def make_beacons(key):
    return jb.pomdp.beacons(horizon=3)


def run_psdp(key, env, **options):
    """Plans on the cover of a fixture, which is the same in every release."""
    return jb.psdp(key, env, jb.load(FIXTURES / "musik-comp.jb")[0].cover, **options)


def run_offline(key, env, **options):
    trajectories = jb.rollout(key, env, jb.Uniform(env.num_actions), episodes=400)
    return jb.solve_offline(key, trajectories, num_actions=env.num_actions, **options)


SIZES = {"num_states": 3, "samples": 600}
BUDGET = {"num_states": 3, "episodes": 1500}
NETWORKS = {
    "decoder": OwnDecoder(3),
    "head": OwnDecoder(3),
    "training": jb.Training(optax.adam(0.03), steps=60, batch_size=64, restarts=1),
}
EXAMPLES = {
    "solve": (make_lock, jb.solve, {"num_states": 3}),
    "solve-own-decoder": (
        make_lock,
        jb.solve,
        {"num_states": 3, "decoder": OwnDecoder(3), "proposals": False},
    ),
    "solve-pixels": (make_maze, jb.solve, {"num_states": 4}),
    "musik": (make_lock, jb.musik, SIZES),
    "musik-comp": (make_lock, jb.musik_comp, SIZES),
    "musik-comp-own-networks": (make_lock, jb.musik_comp, SIZES | NETWORKS),
    "musik-comp-preset": (make_lock, jb.musik_comp, SIZES | {"preset": "authors"}),
    "musik-tab": (make_tabular_lock, jb.musik_tab, SIZES),
    "musik-tab-plain-env": (make_plain_lock, jb.musik_tab, SIZES),
    "psdp": (make_lock, run_psdp, SIZES),
    "homer": (make_lock, jb.homer, SIZES),
    "homer-search": (make_lock, jb.homer, SIZES | {"search": "psdp"}),
    "briee": (make_lock, jb.briee, BUDGET),
    "lsvi-ucb": (make_tabular_lock, jb.lsvi_ucb, BUDGET),
    "etc": (make_tiger, jb.etc, {"num_states": 2, "num_observations": 2, "episodes": 3000}),
    "etc-low-rank": (make_beacons, jb.etc, {"num_states": 3, "episodes": 3000}),
    "plan": (make_tiger, lambda key, env: jb.pomdp.plan(env), {}),
    "plan-point-based": (make_beacons, lambda key, env: jb.pomdp.plan(env, points=8), {}),
    "format-2/solve-exact": (make_tabular_lock, jb.solve, {"episodes": 400}),
    "format-2/solve-codebook": (make_lock, jb.solve, {"episodes": 400}),
    "format-2/solve-own-decoder": (
        make_lock,
        jb.solve,
        {"episodes": 400, "decoder": OwnDecoder(3), "proposals": False},
    ),
    "format-2/solve-offline": (make_tabular_lock, run_offline, {}),
    "format-2/pomdp-solve": (make_tiger, jb.pomdp.solve, {"episodes": 640, "num_states": 6}),
    "format-2/pomdp-solve-encoder": (
        make_beacons,
        jb.pomdp.solve,
        {"episodes": 640, "num_states": 6, "num_observations": 6},
    ),
    "format-2/musik-comp": (make_lock, jb.musik_comp, SIZES),
    "format-2/musik-tab": (make_tabular_lock, jb.musik_tab, SIZES),
    "format-2/psdp": (make_lock, run_psdp, SIZES),
    "format-2/etc": (
        make_tiger,
        jb.etc,
        {"num_states": 2, "num_observations": 2, "episodes": 3000},
    ),
    "format-2/etc-low-rank": (make_beacons, jb.etc, {"num_states": 3, "episodes": 3000}),
}
CHECKPOINTED = (
    "solve",
    "musik",
    "musik-comp",
    "musik-comp-own-networks",
    "musik-tab",
    "musik-tab-plain-env",
    "psdp",
    "homer",
    "homer-search",
    "briee",
    "lsvi-ucb",
    "etc",
    "format-2/solve-exact",
    "format-2/solve-codebook",
    "format-2/pomdp-solve",
    "format-2/pomdp-solve-encoder",
    "format-2/musik-comp",
    "format-2/etc",
)
VALUES = "values", "format-2/values"
ENV_KEY, LEARNER_KEY, ROLLOUT_KEY = jax.random.split(jax.random.key(0), 3)


def make_env(name):
    return EXAMPLES[name][0](ENV_KEY)


def run_example(name, **overrides):
    _, learn, options = EXAMPLES[name]
    return learn(LEARNER_KEY, make_env(name), **options | overrides)


def make_values():
    """Returns the storable values that are not results of a learner."""
    lock, tiger = make_lock(ENV_KEY), make_tiger(ENV_KEY)
    policy = jb.switch(jb.OpenLoop(jnp.array([2, 0, 1])), jb.Uniform(3), at=2)
    cover = jb.load(FIXTURES / "musik-comp.jb")[0].cover
    return {
        "lock": lock,
        "lock-state": lock.reset(ENV_KEY)[1],
        "tabular-lock": make_tabular_lock(ENV_KEY),
        "simplex-lock": jb.envs.simplex_lock(ENV_KEY, horizon=3, num_actions=3),
        "maze": make_maze(ENV_KEY),
        "tiger": tiger,
        "beacons": make_beacons(ENV_KEY),
        "policy": policy,
        "cover-policy": cover.policy(2, 1),
        "trajectories": jb.rollout(ROLLOUT_KEY, lock, policy, episodes=4),
        "evaluation": jb.evaluate(ROLLOUT_KEY, lock, policy, episodes=4),
        "cover-quality": jb.analysis.cover_quality(ROLLOUT_KEY, lock, cover, episodes=8),
    }


@jax.jit
def replay_actions(result, observations):
    """Returns the actions on `[B, H, ...]` observations of the policy and the last cover."""
    key, horizon = jax.random.key(0), observations.shape[1]

    def replay_policy(policy, steps):
        def act(memory, layer_and_obs):
            layer, obs = layer_and_obs
            return policy.act(key, memory, obs, layer)[::-1]

        def replay_episode(episode):
            return jax.lax.scan(act, policy.init(key), (jnp.arange(steps), episode[:steps]))[1]

        return jax.vmap(replay_episode)(observations)

    def replay_cover_policy(index):
        return replay_policy(result.cover.policy(horizon - 1, index), horizon - 1)

    actions = {}
    if hasattr(result, "policy"):
        actions["policy"] = replay_policy(result.policy, horizon)
    if hasattr(result, "cover"):
        actions["cover"] = jax.vmap(replay_cover_policy)(jnp.arange(result.cover.num_states))
    return actions


def interrupt_after(step):
    def callback(metrics):
        if metrics["step"] == step:
            raise KeyboardInterrupt

    return callback


def write_fixtures(name):
    """Writes the fixtures of `name` that do not exist yet."""
    if name in VALUES:
        return jb.save(FIXTURES / f"{name}.jb", make_values())
    if name in CHECKPOINTED:
        with contextlib.suppress(KeyboardInterrupt):
            path = CHECKPOINTS / f"{name}.unfinished"
            run_example(name, checkpoint=path, callback=interrupt_after(1))
        result = run_example(name, checkpoint=shutil.copy(path, path.with_suffix(".finished")))
    else:
        result = run_example(name)
    env = make_env(name)
    trajectories = jb.rollout(ROLLOUT_KEY, env, jb.Uniform(env.num_actions), episodes=24)
    observations = trajectories.observations[:, :-1]
    actions = replay_actions(result, observations)
    if name in CHECKPOINTED:
        jb.save(CHECKPOINTS / f"{name}.expected", (result.episodes, observations, actions))
    if not (FIXTURES / f"{name}.jb").exists():
        jb.save(FIXTURES / f"{name}.jb", (result, observations, actions))


def compress_archive(path):
    """Deflates the members, which are mostly the zeros of unused table rows."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write_fixtures(name)
        for path in FIXTURES.rglob(f"{name}.*"):
            compress_archive(path)
        print(name, flush=True)
