import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxrl_bmdp as jb
from tests.toys import Greedy, Walk, assert_same

KEY = jax.random.key(0)


def make_lock():
    return jb.envs.comb_lock(KEY, horizon=3, num_actions=3)


def learn(processes, **options):
    """Every process compiles for itself, so several of them run the smaller program."""
    if processes > 1:
        return jb.musik_tab(KEY, jb.envs.tabular(make_lock()), num_states=3, samples=80, **options)
    env = jb.envs.comb_lock(KEY, horizon=5)  # One device shares its programs with other tests.
    return jb.solve(KEY, env, episodes=1000, gradients=False, **options)


def learn_walk(key):
    return jb.run(Greedy(), key, Walk(noise=1.0)).means


def make_seed_keys():
    return jax.random.split(KEY, 5)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.mark.parametrize(
    ("devices", "processes"), [pytest.param(4, 1, marks=pytest.mark.slow), (1, 2)]
)
def test_several_devices_split_the_episodes_and_agree_with_one(tmp_path, devices, processes):
    command = [sys.executable, "-m", "tests.core.devices", tmp_path, str(devices), str(processes)]
    port, root = str(find_free_port()), Path(__file__).parents[2]
    workers = [subprocess.Popen([*command, str(i), port], cwd=root) for i in range(processes)]
    try:
        assert [worker.wait(600) for worker in workers] == [0] * processes
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    solution, expected_sweep = learn(processes), jax.vmap(learn_walk)(make_seed_keys())
    assert solution.status.ok
    for process in range(processes):
        outputs = jb.load(tmp_path / f"outputs-{process}")
        assert outputs["shards"] == [40 // (devices * processes)] * devices
        assert outputs["shard_sizes"] == [32 // (devices * processes)]
        assert_same(outputs["solution"], solution, 1e-4)
        assert_same(outputs["resumed"], outputs["solution"])
        assert_same(outputs["sweep"], expected_sweep, 1e-5)


def test_calls_under_a_callers_mesh_agree_with_one_device():
    command = [sys.executable, "-m", "tests.core.meshes"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], timeout=600).returncode == 0


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"devices must be a list such as jax\.devices"):
        jb.run(Greedy(), KEY, Walk(), devices=4)
    with pytest.raises(ValueError, match="keys must hold one key per seed"):
        jb.sweep(learn_walk, KEY)
