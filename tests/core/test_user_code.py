"""User code acts as it would if called now, and is compiled again only if its program changes."""

import contextlib
import functools
import os
import types

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct

import jaxrl_bmdp as jb
from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.user_code import contains_user_code, take_snapshot
from jaxrl_bmdp.envs.emissions import Memoryless
from tests.toys import Greedy, Walk

KEY = jax.random.key(0)
ZEROS = jb.OpenLoop(np.zeros(4, np.int32))
goal = 0
config_module = types.ModuleType("config_module")


@jit(static_argnums=0)
def call_function(function):
    return jnp.asarray(function(), jnp.float32)


@contextlib.contextmanager
def record_compilations():
    names = []

    def listen(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def get_goal():
    return goal


class GoalEnv(Walk):
    def step(self, key, state, action):
        return state, state, jnp.float32(action == get_goal())


def make_state_accessors(tmp_path, monkeypatch):
    """For each kind of state, a function that reads it and one that writes it."""
    mapping, array, path = {"inner": [0]}, np.zeros(2000, np.float32), tmp_path / "goal"
    captured = device_array = None

    class Base:
        value = 0

    class Derived(Base):
        __slots__ = ("slot",)

        @property
        def alias(self):
            return self.attribute

        def __call__(self):
            return self.value

    instance = Derived()

    def set_captured(value):
        nonlocal captured, device_array
        captured, device_array = value, np.full(3, value, np.float32)
        device_array = jax.device_put(device_array)

    def bind_setter(target, name):
        return lambda value: monkeypatch.setattr(target, name, value, raising=False)

    set_goal = functools.partial(monkeypatch.setitem, globals(), "goal")
    return {
        "global": (get_goal, set_goal),
        "partial": (functools.partial(lambda read: read(), get_goal), set_goal),
        "cached branch": (lambda: jax.lax.cond(True, get_goal, get_goal), set_goal),
        "dynamic lookup": (lambda: globals()["go" + "al"], set_goal),
        "closure": (lambda: captured, set_captured),
        "jax array": (lambda: device_array[0], set_captured),
        "callback": (
            lambda: jax.pure_callback(
                functools.partial(np.float32, captured), jax.ShapeDtypeStruct((), np.float32)
            ),
            set_captured,
        ),
        "container": (lambda: mapping["inner"][0], lambda x: mapping["inner"].insert(0, x)),
        "numpy array": (lambda: jnp.asarray(array)[1000], lambda x: array.put(1000, x)),
        "class attribute": (instance, bind_setter(Base, "value")),
        "property": (lambda: instance.alias, bind_setter(instance, "attribute")),
        "slot": (lambda: instance.slot, bind_setter(instance, "slot")),
        "module": (lambda: config_module.value, bind_setter(config_module, "value")),
        "variable": (lambda: int(os.getenv("GOAL")), lambda x: monkeypatch.setenv("GOAL", str(x))),
        "file": (lambda: int(path.read_text()), lambda x: path.write_text(str(x))),
    }


def test_every_kind_of_state_is_current_and_only_a_change_compiles(tmp_path, monkeypatch, subtests):
    for kind, (read, write) in make_state_accessors(tmp_path, monkeypatch).items():
        with subtests.test(kind):
            for value in (-1, -2):
                write(value)
                assert call_function(read).item() == value
            with record_compilations() as compilations:
                for value in (-2, -1):
                    write(value)
                    assert call_function(read).item() == value
            assert compilations == []


def test_a_modified_64_bit_array_is_current():
    array = np.zeros(3, np.float64)

    def read():
        return jnp.asarray(array)[1]

    for value in (1, 2):
        array[1] = value
        assert call_function(read).item() == value


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "jit"])
def test_custom_rules_are_current(monkeypatch, wrap):
    apply_function = jit(lambda function, x: function(x), static_argnums=0)
    forward, reverse = jax.custom_jvp(lambda x: x), jax.custom_vjp(lambda x: x)
    forward.defjvp(lambda primals, tangents: (primals[0], goal * tangents[0]))
    reverse.defvjp(lambda x: (x, None), lambda _, cotangent: (goal * cotangent,))
    for value in (1, 5):
        monkeypatch.setitem(globals(), "goal", value)
        for function in (forward, reverse):
            assert apply_function(function, 1.0) == 1
            assert jax.grad(wrap(functools.partial(apply_function, function)))(1.0) == value


@pytest.mark.parametrize("env", [None, GoalEnv()], ids=["library", "user"])
def test_a_donated_argument_is_consumed(env):
    increment, array = jit(lambda array, env: array + 1, donate_argnums=0), jnp.zeros(3)
    assert increment(array, env).tolist() == [1, 1, 1]
    assert array.is_deleted()


def test_unchanged_code_is_not_traced_again():
    chex.clear_trace_counter()
    traced = jit(chex.assert_max_traces(lambda env, module, optimizer: env.pay, n=1),
                 static_argnums=(1, 2))  # fmt: skip

    class Network(nn.Module):
        width: int = 3

        @nn.compact
        def __call__(self, x):
            return nn.relu(nn.Dense(self.width)(x)) * goal

    optimizer = optax.adam(lambda count: goal)
    assert [traced(GoalEnv(pay=pay), Network(), optimizer) for pay in (1.0, 2.0)] == [1, 2]


def test_side_effects_cause_no_compilation():
    traces, calls = [], []

    def log_and_return():
        traces.append(None)
        jax.debug.callback(lambda: calls.append(None))
        return 1

    call_function(log_and_return).block_until_ready()
    with record_compilations() as compilations:
        call_function(log_and_return).block_until_ready()
    jax.effects_barrier()
    assert (compilations, len(calls)) == ([], 2)


def test_built_in_arguments_need_no_snapshot():
    env = jb.envs.comb_lock(KEY, horizon=4)
    assert not contains_user_code((env, jb.MusIK.create(env, num_states=3, samples=600)))


@pytest.mark.parametrize("is_pytree", [True, False])
def test_evaluate_uses_the_current_environment(monkeypatch, is_pytree):
    env = GoalEnv()
    if not is_pytree:
        env = types.SimpleNamespace(horizon=4, num_actions=3, reset=env.reset, step=env.step)
    assert jb.evaluate(KEY, env, ZEROS, episodes=1).mean_return == 4
    with record_compilations() as compilations:
        jb.evaluate(KEY, env, ZEROS, episodes=1)
    assert compilations == []
    monkeypatch.setitem(globals(), "goal", 1)
    assert jb.evaluate(KEY, env, ZEROS, episodes=1).mean_return == 0


def test_rollout_uses_the_current_policy_and_emission_under_vmap(monkeypatch):
    class GoalPolicy(struct.PyTreeNode):
        def init(self, key):
            return ()

        def act(self, key, memory, obs, layer):
            return goal, memory

    emission = Memoryless(lambda key, state, layer: jnp.zeros(1 + goal))
    env = jb.envs.twins(KEY).replace(emission=emission)
    play = jax.vmap(lambda key: jb.rollout(key, env, GoalPolicy(), episodes=1))
    for value in (0, 1):
        monkeypatch.setitem(globals(), "goal", value)
        trajectories = play(KEY[None])
        assert np.all(np.asarray(trajectories.actions) == value)
        assert trajectories.observations.shape[-1] == 1 + value


def test_run_refreshes_an_algorithm_that_uses_jax_jit(monkeypatch):
    for value in (1, 2):
        monkeypatch.setitem(globals(), "goal", value)
        assert jb.run(Greedy(), KEY, GoalEnv()).policy.actions.tolist() == [value] * 4


@pytest.mark.slow
def test_psdp_uses_the_current_reward(monkeypatch):
    class UniformCover(struct.PyTreeNode):
        horizon, num_states = 1, 1

        def policy(self, layer, index):
            return jb.Uniform(3)

    def compute_reward(layer, obs, action, next_obs):
        return action == goal

    env, options = Walk(horizon=1), {"num_states": 1, "samples": 60, "reward": compute_reward}
    for value in (1, 2):
        monkeypatch.setitem(globals(), "goal", value)
        policy = jb.psdp(KEY, env, UniformCover(), **options).policy
        assert jb.rollout(KEY, env, policy, episodes=1).actions.item() == value


class GoalNetwork(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(3)(obs) * goal


class GoalObjective(jb.InverseKinematics):
    def compute_loss(self, params, batch):
        return goal * super().compute_loss(params, batch)


class GoalExploration:
    def compute_priorities(self, key, visit_counts):
        return visit_counts + goal


@pytest.mark.parametrize(
    "option",
    [
        {"decoder": GoalNetwork()},
        {"optimizer": optax.adam(lambda count: goal)},
        {"objective": GoalObjective()},
        {"exploration": GoalExploration()},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_algorithms_snapshot_covers_each_option(monkeypatch, option):
    algorithm = jb.MusIK.create(jb.envs.twins(KEY), num_states=3, samples=600, **option)
    snapshot = take_snapshot(algorithm)
    assert contains_user_code(algorithm)
    assert take_snapshot(algorithm) == snapshot
    monkeypatch.setitem(globals(), "goal", 1)
    assert take_snapshot(algorithm) != snapshot
