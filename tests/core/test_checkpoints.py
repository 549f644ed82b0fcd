import re
import signal
import subprocess
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import struct

import jaxrl_bmdp as jb
from jaxrl_bmdp.core.results import State
from jaxrl_bmdp.io import archive
from tests.storage.examples import interrupt_after
from tests.toys import Greedy, Walk, assert_same

KEY = jax.random.key(0)
ENV = Walk(noise=1.0)
GOALS = {"action": 0}


class GoalWalk(Walk):
    def step(self, key, state, action):
        return state, state, jnp.float32(action == GOALS["action"])


class GrowingState(State):
    history: jax.Array
    transforms: tuple = struct.field(pytree_node=False)


class Growing(struct.PyTreeNode):
    """Its state has an array that grows, and two functions with the same name."""

    def num_steps(self, env):
        return 3

    def init(self, key, env):
        transforms = (lambda x: x + 1, lambda x: 10 * x)
        return GrowingState.first(key, history=jnp.ones(1, jnp.int32), transforms=transforms)

    def step(self, state, env):
        value = state.transforms[int(state.step) % 2](state.history[-1])
        return state.replace(step=state.step + 1, history=jnp.append(state.history, value))

    def metrics(self, state):
        return {}

    def result(self, state, env):
        return state.history


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


@pytest.mark.parametrize("step", [1, 3, 4])
def test_an_interrupted_run_runs_only_the_remaining_steps(path, step):
    with pytest.raises(KeyboardInterrupt):
        jb.run(Greedy(), KEY, ENV, checkpoint=path, callback=interrupt_after(step))
    log = []
    resumed = jb.run(Greedy(), KEY, ENV, checkpoint=str(path), callback=log.append)
    assert [metrics["step"] for metrics in log] == list(range(step + 1, 5))
    assert_same(resumed, jb.run(Greedy(), KEY, ENV))


@pytest.mark.parametrize(
    ("algorithm", "seed", "env", "message"),
    [
        (Greedy(samples=33), 0, ENV, "samples was 32, and is now 33"),
        (Greedy(), 1, ENV, r"key was \[0, 0\], and is now \[0, 1\]"),
        (Greedy(), 0, ENV.replace(horizon=5), "env.horizon was 4, and is now 5"),
        (Greedy(), 0, ENV.replace(pay=2.0), "env.pay was 1.0, and is now 2.0"),
    ],
)
def test_a_changed_setting_is_named_and_the_file_is_unchanged(path, algorithm, seed, env, message):
    jb.run(Greedy(), KEY, ENV, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        jb.run(algorithm, jax.random.key(seed), env, checkpoint=path)
    assert path.read_bytes() == before


def test_an_optimizer_is_compared_by_its_hyperparameters(path):
    jb.run(Greedy(optimizer=optax.adam(0.1)), KEY, ENV, checkpoint=path)
    jb.run(Greedy(optimizer=optax.adam(0.1)), KEY, ENV, checkpoint=path, callback=pytest.fail)
    for other in (optax.adam(0.2), optax.adam(0.1, b1=0.5), optax.sgd(0.1)):
        with pytest.raises(ValueError, match="optimizer was"):
            jb.run(Greedy(optimizer=other), KEY, ENV, checkpoint=path)


def test_a_plain_environment_is_compared_by_its_behavior(path):
    def make_env(rewards):
        def step(key, state, action):
            return state, state, jnp.array(rewards)[action]

        return types.SimpleNamespace(horizon=2, num_actions=2, reset=ENV.reset, step=step)

    jb.run(Greedy(), KEY, make_env([0.0, 1.0]), checkpoint=path)
    jb.run(Greedy(), KEY, make_env([0.0, 1.0]), checkpoint=path, callback=pytest.fail)
    with pytest.raises(ValueError, match="other settings: env"):
        jb.run(Greedy(), KEY, make_env([1.0, 0.0]), checkpoint=path)


def test_a_changed_global_is_refused_until_it_is_restored(path, monkeypatch):
    expected = jb.run(Greedy(), KEY, GoalWalk(), checkpoint=path)
    with monkeypatch.context() as patch:
        patch.setitem(GOALS, "action", 2)
        with pytest.raises(ValueError, match="other settings: env was GoalWalk"):
            jb.run(Greedy(), KEY, GoalWalk(), checkpoint=path)
    assert_same(jb.run(Greedy(), KEY, GoalWalk(), checkpoint=path, callback=pytest.fail), expected)


def test_a_state_may_outgrow_the_initial_state(path):
    with pytest.raises(KeyboardInterrupt):
        jb.run(Growing(), KEY, ENV, checkpoint=path, callback=interrupt_after(2))
    log = []
    history = jb.run(Growing(), KEY, ENV, checkpoint=path, callback=log.append)
    assert (history.tolist(), len(log)) == ([1, 2, 20, 21], 1)


@pytest.mark.parametrize("software", [{}, {"software": "Python 3.11, jax 0.10.2"}])
def test_an_upgrade_changes_the_hashes_of_code_and_the_run_resumes(path, software):
    def make_greedy(**sizes):
        return Greedy(optimizer=optax.adam(0.1), **sizes)

    env = ENV.replace(pay=jnp.float32(1))
    with pytest.raises(KeyboardInterrupt):
        jb.run(make_greedy(), KEY, env, checkpoint=path, callback=interrupt_after(2))
    _, contents, arrays = archive.read_archive(path, "checkpoint")
    settings = contents["settings"]
    del settings["software"]
    for name in ("optimizer", "env's reset and step"):
        settings[name] = re.sub("[0-9a-f]{12}", "0" * 12, settings[name])
    archive.write_archive(path, "checkpoint", contents | {"settings": settings | software}, arrays)

    with pytest.raises(ValueError, match="samples was 32"):
        jb.run(make_greedy(samples=33), KEY, env, checkpoint=path)
    with pytest.raises(ValueError, match=r"env\.pay was"):
        jb.run(make_greedy(), KEY, ENV.replace(pay=jnp.float32(2)), checkpoint=path)
    log = []
    with pytest.warns(UserWarning, match="assumed unchanged"):
        resumed = jb.run(make_greedy(), KEY, env, checkpoint=path, callback=log.append)
    assert [metrics["step"] for metrics in log] == [3, 4]
    assert_same(resumed, jb.run(make_greedy(), KEY, env))


def test_a_path_that_cannot_be_written_fails_before_any_work(tmp_path):
    with pytest.raises(OSError, match="could not write"):
        jb.run(Greedy(), KEY, ENV, checkpoint=tmp_path / "absent" / "run", callback=pytest.fail)


def test_other_files_are_never_overwritten(path):
    path.write_text("notes")
    with pytest.raises(ValueError, match="not in jaxrl_bmdp format"):
        jb.run(Greedy(), KEY, ENV, checkpoint=path)
    assert path.read_text() == "notes"
    jb.save(path, jb.Uniform(2))
    with pytest.raises(ValueError, match="contains a result, not a checkpoint"):
        jb.run(Greedy(), KEY, ENV, checkpoint=path)


def test_the_temporary_file_of_a_killed_write_is_removed(path):
    (path.parent / f".{path.name}.0123abcd.partial").write_text("half")
    jb.run(Greedy(), KEY, ENV, checkpoint=path)
    assert list(path.parent.iterdir()) == [path]


def test_a_run_with_invalid_rewards_raises_again_on_resuming(path):
    for _ in range(2):
        with pytest.raises(ValueError, match="NaN"):
            jb.run(Greedy(), KEY, ENV.replace(pay=float("nan")), checkpoint=path)


def test_a_killed_process_is_resumed_in_another(path):
    program = """
import os, signal, sys
from tests.core.test_checkpoints import ENV, KEY, Greedy, jb

def kill_process(metrics):
    if metrics["step"] == 2:
        os.kill(os.getpid(), signal.SIGKILL)

jb.run(Greedy(), KEY, ENV, checkpoint=sys.argv[1], callback=kill_process)
"""
    killed = subprocess.run([sys.executable, "-c", program, path], cwd=Path(__file__).parents[2])
    assert killed.returncode == -signal.SIGKILL
    log = []
    resumed = jb.run(Greedy(), KEY, ENV, checkpoint=path, callback=log.append)
    assert [metrics["step"] for metrics in log][-2:] == [3, 4]
    assert_same(resumed, jb.run(Greedy(), KEY, ENV))
