"""What cannot fit in memory is refused before any work, with its size."""

import resource

import jax
import numpy as np
import pytest

import jaxrl_bmdp as jb
from jaxrl_bmdp.core import memory
from tests.toys import Greedy, Walk

KEY = jax.random.key(0)


def make_lock(horizon=5):
    return jb.envs.comb_lock(KEY, horizon=horizon)


CALLS = {
    "horizon": lambda: jb.envs.comb_lock(KEY, horizon=10**12),
    "states": lambda: jb.envs.random_block_mdp(KEY, num_states=10**6),
    "episodes": lambda: jb.rollout(KEY, make_lock(), jb.Uniform(10), episodes=10**12),
    "samples": lambda: jb.homer(KEY, make_lock(), num_states=3, samples=10**12),
    "num_states": lambda: jb.musik_tab(
        KEY, jb.envs.tabular(make_lock()), num_states=10**9, samples=999
    ),
    "or num_states": lambda: jb.musik(KEY, make_lock(), num_states=2000, samples=100),
    "the horizon": lambda: jb.musik(KEY, make_lock(20_000), num_states=3, samples=100),
}


@pytest.mark.parametrize("argument", CALLS)
def test_a_run_too_large_is_refused_with_its_size_and_what_to_lower(argument):
    with pytest.raises(ValueError, match=rf"needs about [\d,.]+ GB.*lower.*{argument}"):
        CALLS[argument]()


BATCHED_CALLS = {
    "rollout": lambda key: jb.rollout(key, Walk(), jb.Uniform(3), episodes=1000),
    "evaluate": lambda key: jb.evaluate(key, Walk(), jb.Uniform(3), episodes=10_000),
    "run": lambda key: jb.run(Greedy(), key, Walk(horizon=5000)),
}


@pytest.mark.parametrize("name", BATCHED_CALLS)
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["plain", "jit"])
def test_every_enclosing_vmap_multiplies_the_size(monkeypatch, name, transform):
    monkeypatch.setattr(memory, "get_device_capacity", lambda: 1e7)
    batched = jax.vmap(jax.vmap(transform(BATCHED_CALLS[name])))
    jax.eval_shape(batched, jax.ShapeDtypeStruct((2, 20), KEY.dtype))
    with pytest.raises(ValueError, match=r"needs about.*map over fewer than 400 inputs"):
        jax.eval_shape(batched, jax.ShapeDtypeStruct((20, 20), KEY.dtype))


def test_the_check_allows_differentiation():
    def compute_value(pay):
        return jb.evaluate(KEY, Walk(pay=pay), jb.OpenLoop(np.ones(4, int)), episodes=1).mean_return

    assert jax.vmap(jax.grad(compute_value))(np.ones(2, np.float32)).tolist() == [4, 4]


@pytest.mark.parametrize("limited", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_rlimits_bound_the_host_capacity(monkeypatch, limited):
    def get_limits(name):
        return 12345 if name == limited else resource.RLIM_INFINITY, resource.RLIM_INFINITY

    monkeypatch.setattr(resource, "getrlimit", get_limits)
    assert memory.get_host_capacity() == 12345


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000", "memory.max": "7000"}),
        ("0::/not/mounted", {"memory.max": "5000"}),
        ("5:cpu:/b\n4:memory:/a", {"memory/a/memory.limit_in_bytes": "5000"}),
        ("0::/job", {"job/memory.max": "7000", "job/memory.high": "5000"}),
        ("0::/pod/id/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000"}),
        ("0::/a/b", {"a/b/memory.max": "5000", "b/memory.max": "10"}),
        ("4:memory:/docker/id/job", {"memory/job/memory.limit_in_bytes": "5000"}),
        ("4:memory:/pod/id", {"memory/memory.stat": "rss 10\nhierarchical_memory_limit 5000"}),
    ],
)
def test_cgroup_limits_bound_the_host_capacity(monkeypatch, tmp_path, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUP_MOUNT", tmp_path)
    assert memory.get_host_capacity() == 5000
