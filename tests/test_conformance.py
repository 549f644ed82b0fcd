"""What holds for every learner. To add one, add a line to `LEARNERS`."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxrl_bmdp as jb

STARTED = []
KEYS = jax.random.split(jax.random.key(0), 2)


def count_resets(bits):
    STARTED.append(bits.size)
    return np.zeros(bits.shape, np.int32)


class Corridor(struct.PyTreeNode):
    """State 0 stays 0 only under the layer's secret action, and the last one earns 1.

    If `counted`, it reports every reset to `STARTED`, and gives NaN for any step past the horizon.
    """

    secrets: jax.Array
    integers: bool = struct.field(pytree_node=False)
    num_actions: int = struct.field(pytree_node=False, default=2)
    counted: bool = struct.field(pytree_node=False, default=True)

    @property
    def horizon(self):
        return len(self.secrets)

    def observe(self, key, has_failed):
        noise = 0.05 * jax.random.normal(key, (4,), jnp.float32)
        return (
            has_failed
            if self.integers
            else jax.nn.one_hot(has_failed, 4, dtype=jnp.float32) + noise
        )

    def reset(self, key):
        zero = jnp.zeros((), jnp.int32)
        if self.counted:
            bits = jax.random.key_data(key)[0]
            zero = jax.pure_callback(count_resets, zero, bits, vmap_method="expand_dims")
        return self.observe(key, zero), (zero, jnp.zeros((), jnp.int32))

    def step(self, key, state, action):
        has_failed, layer = state
        has_failed = has_failed | (action != self.secrets[layer])
        reward = jnp.float32((layer == self.horizon - 1) & (has_failed == 0))
        reward = jnp.where(layer < self.horizon, reward, jnp.nan)
        return self.observe(key, has_failed), (has_failed, layer + 1), reward


class KnownCover(struct.PyTreeNode):
    """Policy 0 plays the secrets, and policy 1 never does."""

    secrets: jax.Array
    num_states = 2

    @property
    def horizon(self):
        return len(self.secrets)

    def policy(self, layer, index):
        return jb.switch(jb.OpenLoop(self.secrets ^ index), jb.Uniform(2), at=layer)


def psdp_on_a_known_cover(key, env, **sizes):
    return jb.psdp(key, env, KnownCover(env.secrets), **sizes)


class Learner(NamedTuple):
    function: Callable
    sizes: dict
    integers: bool = False

    def __call__(self, key, **options):
        return self.function(key, self.make_env(), num_states=2, **self.sizes, **options)

    def make_env(self):
        secrets = np.random.default_rng(0).integers(2, size=5, dtype=np.int32)
        return Corridor(jax.device_put(secrets), self.integers)


LEARNERS = {
    "briee": Learner(jb.briee, {"episodes": 1000}),
    "homer": Learner(jb.homer, {"samples": 100}),
    "lsvi_ucb": Learner(jb.lsvi_ucb, {"episodes": 1000}, integers=True),
    "musik": Learner(jb.musik, {"samples": 100}),
    "musik_comp": Learner(jb.musik_comp, {"samples": 100}),
    "musik_tab": Learner(jb.musik_tab, {"samples": 50}, integers=True),
    "etc": Learner(jb.etc, {"episodes": 400, "num_observations": 2}, integers=True),
    "pomdp.solve": Learner(jb.pomdp.solve, {"episodes": 320, "num_observations": 2}, integers=True),
    "solve": Learner(jb.solve, {}),
    "psdp": Learner(psdp_on_a_known_cover, {"samples": 100}),
}

pytestmark = pytest.mark.parametrize("name", LEARNERS)


@contextlib.contextmanager
def record_compilations():
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@functools.cache
def _run_plainly(name, seed):
    """The result of a plain call, the resets that it caused, and what each step compiled."""
    STARTED.clear()
    by_step = []
    with record_compilations() as compiled:

        def end_step(metrics):
            by_step.append({details["fun_name"] for details in compiled})
            compiled.clear()

        result = jax.block_until_ready(LEARNERS[name](KEYS[seed], callback=end_step))
    return result, sum(STARTED), by_step


def run_plainly(name, seed=0):
    _run_plainly(name, 0)  # Always first, so that it is the one that compiles.
    return _run_plainly(name, seed)


def roll_out_result(name, result):
    """Episodes of the result's policy, or else of its cover's policies for the last layer."""
    if hasattr(result, "policy"):
        policies = [result.policy]
    else:
        policies = [result.cover.policy(4, index) for index in range(2)]
    return [jb.rollout(KEYS[0], LEARNERS[name].make_env(), each, episodes=32) for each in policies]


def test_learns_an_environment_of_the_callers(name):
    result = run_plainly(name)[0]
    assert result.status.ok
    secrets = LEARNERS[name].make_env().secrets
    needed = 5 if hasattr(result, "policy") else 4
    assert any(
        (each.actions == secrets)[:, :needed].all() for each in roll_out_result(name, result)
    )


def test_reports_every_episode_that_the_environment_saw(name):
    result, resets, _ = run_plainly(name)
    assert result.episodes == resets > 0


def test_a_second_call_compiles_nothing_and_depends_only_on_its_key(name):
    first = run_plainly(name)[0]
    with record_compilations() as compiled:
        again = LEARNERS[name](KEYS[0])
    assert not compiled
    jax.tree.map(np.testing.assert_array_equal, first, again)


def test_no_step_compiles_a_function_that_an_earlier_step_compiled(name):
    compiled = [function for step in run_plainly(name)[2] for function in step]
    assert 0 < len(set(compiled)) == len(compiled)


def test_jit_and_vmap_over_seeds_agree_with_plain_calls(name):
    results = jax.jit(jax.vmap(LEARNERS[name]))(KEYS)
    for seed in range(len(KEYS)):
        batched, plain = jb.take(results, seed), run_plainly(name, seed=seed)[0]
        assert batched.episodes == plain.episodes
        assert batched.status.code == plain.status.code
        jax.tree.map(
            np.testing.assert_array_equal, *(roll_out_result(name, r) for r in (batched, plain))
        )


def test_types_do_not_change_in_64_bit_mode(name):
    narrow = jax.tree.map(lambda leaf: leaf.dtype, run_plainly(name)[0])
    with jax.enable_x64():
        wide = jax.eval_shape(LEARNERS[name], KEYS[0])
    assert jax.tree.leaves(jax.tree.map(lambda leaf: leaf.dtype, wide)) == jax.tree.leaves(narrow)


def test_lowers_for_gpus_and_tpus(name):
    learner = LEARNERS[name]
    env = learner.make_env().replace(counted=False)
    whole = jax.jit(lambda key: learner.function(key, env, num_states=2, **learner.sizes))
    assert jax.export.export(whole, platforms=("cuda", "tpu"))(KEYS[0]).platforms == ("cuda", "tpu")


def test_a_result_survives_a_file(name, tmp_path):
    result = run_plainly(name)[0]
    jb.save(tmp_path / "result.jb", result)
    jax.tree.map(np.testing.assert_array_equal, jb.load(tmp_path / "result.jb"), result)


def test_refuses_no_states_and_an_incomplete_environment(name):
    learner = LEARNERS[name]
    with pytest.raises(ValueError, match="num_states must be at least 1"):
        learner.function(KEYS[0], learner.make_env(), num_states=0, **learner.sizes)

    class NoStep:
        horizon, num_actions, secrets, reset = (
            5,
            2,
            learner.make_env().secrets,
            learner.make_env().reset,
        )

    with pytest.raises(TypeError, match="lacks `step`"):
        learner.function(KEYS[0], NoStep(), num_states=2, **learner.sizes)
