"""`from_gymnasium`."""

import collections
import gc
import itertools
import random

import gymnasium
import jax
import minigrid.wrappers
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import jaxrl_bmdp as jb
from tests.toys import Greedy, assert_same

KEY = jax.random.key(0)


class Drift(gymnasium.Env):
    """Moves by the action, 1 or 2, plus noise. The reward is the action. Terminates beyond 4."""

    action_space = spaces.Discrete(2, start=1)
    observation_space = spaces.Box(0, 10, (1,), np.float64)

    def __init__(self, calls):
        self.calls = calls
        self.position = np.zeros(1)  # One buffer serves all observations.
        calls["init"] += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.calls["reset"] += 1
        self.position[:] = 0
        return self.position, {}

    def step(self, action):
        assert self.position <= 4
        self.position += action + self.np_random.uniform(0, 0.1)
        return self.position, action, self.position[0] > 4, False, {}

    def close(self):
        self.calls["close"] += 1


class Clock(gymnasium.Env):
    """Observes `observe(step count)`."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, observe=int, reward=0.0, max_seed=2**64):
        self.observation_space = spaces.Discrete(3) if space is None else space
        self.observe, self.reward, self.max_seed = observe, reward, max_seed

    def reset(self, *, seed=None, options=None):
        assert seed <= self.max_seed
        self.last_seed, self.time = seed, 0
        return self.observe(0), {}

    def step(self, action):
        self.time += 1
        return self.observe(self.time), self.reward, False, False, {}


class CustomText(gymnasium.Space):
    pass


def make_drift(**options):
    calls = collections.Counter()
    env = jb.envs.from_gymnasium(lambda: Drift(calls), horizon=5, **options)
    del calls["reset"]  # Those of the determinism check.
    return env, calls


def adapt_clock(*args, **options):
    return jb.envs.from_gymnasium(lambda: Clock(*args, **options), horizon=2)


def play_uniformly(env, key=KEY):
    return jax.device_get(jb.rollout(key, env, jb.Uniform(env.num_actions), episodes=20))


def step_pool(env, seeds=((0, 0),)):
    """The observations and rewards of one step, from the callbacks alone: nothing is compiled."""
    seeds = np.uint32(seeds)
    obs = env.simulators.reset(seeds)
    histories = np.pad(seeds, ((0, 0), (0, env.horizon)))
    return env.simulators.step(histories, np.zeros(len(seeds), np.int32), obs)[:2]


def test_terminal_states_are_absorbing_and_never_reset():
    env, calls = make_drift()
    trajectories = play_uniformly(env)
    position = trajectories.observations[..., 0]
    is_running = position[:, :-1] <= 4
    assert not is_running.all()
    np.testing.assert_array_equal(trajectories.terminated, position[:, 1:] > 4)
    np.testing.assert_array_equal(trajectories.is_played, is_running)
    np.testing.assert_array_equal(trajectories.rewards, is_running * (trajectories.actions + 1))
    np.testing.assert_array_equal(np.floor(np.diff(position)), trajectories.rewards)
    assert not np.diff(position)[~is_running].any()
    assert calls == {"init": 20, "reset": 20}
    assert len(set(position[:, 1])) == 20
    assert_same(trajectories, play_uniformly(env))
    other = play_uniformly(env, jax.random.key(1))
    assert not np.array_equal(trajectories.observations, other.observations)


def test_a_time_limit_truncates_and_does_not_terminate():
    calls = collections.Counter()
    env = jb.envs.from_gymnasium(lambda: wrappers.TimeLimit(Drift(calls), 2), horizon=5)
    trajectories = play_uniformly(env)
    assert (trajectories.lengths == 2).all()
    assert not trajectories.rewards[:, 2:].any()
    is_terminal = (trajectories.actions[:, :2] == 1).all(axis=1)
    assert 0 < is_terminal.sum() < 20
    np.testing.assert_array_equal(trajectories.terminated[:, -1], is_terminal)


def test_max_simulators_does_not_change_the_episodes():
    env, calls = make_drift(max_simulators=3)
    assert_same(play_uniformly(env), play_uniformly(make_drift()[0]))
    assert calls["init"] == 3


def test_a_learner_reuses_simulators_and_gives_the_same_result_under_vmap():
    env, calls = make_drift()
    result = jb.run(Greedy(), KEY, env)
    assert calls == {"init": 32, "reset": int(result.episodes)}
    batch = jax.vmap(lambda key: jb.run(Greedy(), key, env))(jax.vmap(jax.random.key)(np.arange(2)))
    assert_same(result, jb.take(batch, 0), 1e-6)


def test_frozen_lake_follows_its_transition_table():
    table = gymnasium.make("FrozenLake-v1").unwrapped.P
    env = jb.envs.from_gymnasium(lambda: gymnasium.make("FrozenLake-v1"), horizon=20)
    trajectories = play_uniformly(env)
    assert trajectories.observations.dtype == np.int32
    for states, actions in zip(trajectories.observations, trajectories.actions, strict=True):
        for state, action, next_state in zip(states, actions, states[1:], strict=False):
            assert next_state in [outcome[1] for outcome in table[state][action]]


def test_a_checkpoint_compares_the_arguments_of_the_simulator(tmp_path):
    def learn(**options):
        env = jb.envs.from_gymnasium(lambda: gymnasium.make("FrozenLake-v1", **options), horizon=2)
        return jb.run(Greedy(samples=4), KEY, env, checkpoint=tmp_path / "run")

    assert_same(learn(is_slippery=True), learn(is_slippery=True))
    with pytest.raises(ValueError, match="'is_slippery': False"):
        learn(is_slippery=False)


def test_simulators_are_closed_once_by_a_with_block_and_by_garbage_collection():
    env, calls = make_drift()
    with env:
        expected = step_pool(env)
    assert calls["close"] == calls["init"] == 4
    np.testing.assert_array_equal(step_pool(env)[0], expected[0])
    play_uniformly(env)
    del env
    jax.clear_caches()
    gc.collect()
    assert calls["close"] == calls["init"] == 24


def test_simulators_are_closed_when_the_check_fails():
    calls = collections.Counter()
    with pytest.raises(ValueError, match="seed does not determine"):
        jb.envs.from_gymnasium(lambda: wrappers.NormalizeReward(Drift(calls)), horizon=5)
    assert calls["close"] == calls["init"] == 4


@pytest.mark.parametrize("bit_count", [64, 63, 32, 31])
def test_seeds_have_as_many_bits_as_the_simulator_accepts(bit_count):
    simulators = []

    def make_env():
        simulators.append(Clock(max_seed=2**bit_count - 1))
        return simulators[-1]

    env = jb.envs.from_gymnasium(make_env, horizon=2, max_simulators=1)
    step_pool(env, [(2**32 - 1, 2**32 - 2)])
    assert simulators[0].last_seed == 2**bit_count - 2


def test_a_failure_of_reset_is_not_mistaken_for_a_seed_limit():
    with pytest.raises(ZeroDivisionError):
        adapt_clock(observe=lambda time: 1 // time)


@pytest.mark.parametrize("reward", [1.5, np.float16(1.5), np.array([1.5]), [[1.5]], np.array(1.5)])
def test_a_reward_is_any_single_number(reward):
    assert step_pool(adapt_clock(reward=reward))[1].tolist() == [1.5]


@pytest.mark.parametrize(
    ("space", "observe", "expected"),
    [
        (spaces.Box(0, 2**40, (1,), np.int64), lambda t: np.array([t]), np.int32([1])),
        (spaces.Box(0, 1, (1,), np.float64), lambda t: np.array([t / 3]), np.float32([1 / 3])),
        (spaces.Discrete(3, start=2**40), lambda t: 2**40 + t, np.int32(1)),
        (spaces.MultiBinary(2), lambda t: [t % 2, 0], np.int8([1, 0])),
        (
            spaces.Dict(a=CustomText(), b=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 2)])),
            lambda t: {"a": "constant", "b": (t, np.float32([t]))},
            np.float32([0, 1, 0, 1]),
        ),
    ],
)
def test_observations_keep_their_values_in_32_bits(space, observe, expected):
    obs, _ = step_pool(adapt_clock(space, observe))
    np.testing.assert_array_equal(obs[0], expected, strict=True)


@pytest.mark.parametrize(
    ("space", "observe"),
    [
        (spaces.Box(0, 2**40, (1,), np.int64), lambda t: np.array([t << 32])),
        (spaces.Box(0, 2**40, (1,), np.int64), lambda t: np.array([t << 31])),
        (spaces.Box(0, 2**40, (1,), np.uint64), lambda t: np.uint64([t << 32])),
        (spaces.Discrete(2**40), lambda t: t << 32),
        (spaces.MultiDiscrete([2**40]), lambda t: np.array([t << 32])),
        (spaces.Box(0, np.inf, (1,), np.float64), lambda t: np.array([t * 1e300])),
        (spaces.Box(0, np.inf, (1,), np.float64), lambda t: np.array([1e9 + t])),
        (
            spaces.Tuple([spaces.Box(0, 1), spaces.Box(0, 2**30, (1,), np.int32)]),
            lambda t: (np.float32([0]), np.int32([2**24 + t])),
        ),
    ],
)
def test_an_observation_that_32_bits_cannot_represent_is_refused(space, observe):
    with pytest.raises(ValueError, match=r"observation.* value .*32 cannot represent"):
        adapt_clock(space, observe)


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Discrete(3), -1),
        (spaces.Discrete(3), 3),
        (spaces.Discrete(3), 0.5),
        (spaces.Discrete(3, start=1), 0),
        (spaces.MultiDiscrete([2, 2]), np.array([2, 0])),
        (spaces.MultiDiscrete([2, 2]), np.array([0, -1])),
        (spaces.MultiBinary(1), np.array([0.5])),
        (spaces.Box(0, 1, (2,)), np.zeros(3)),
        (spaces.Text(2, charset="ab"), "c"),
        (spaces.OneOf([spaces.Discrete(2), spaces.Discrete(2)]), (0, -1)),
    ],
)
def test_a_nested_value_that_the_encoding_cannot_represent_is_refused(space, value):
    with pytest.raises(ValueError, match=r"observation\['key'\]\[0\] (has|is) "):
        adapt_clock(spaces.Dict(key=spaces.Tuple([space])), lambda _: {"key": (value,)})


def test_a_nested_value_outside_its_box_is_kept():
    space = spaces.Tuple([spaces.Box(0, 255, (1,), np.uint8), spaces.MultiDiscrete([2, 3])])
    obs, _ = step_pool(adapt_clock(space, lambda _: (np.array([300]), np.array([1, 2]))))
    assert obs.tolist() == [[300, 0, 1, 0, 0, 1]]


def make_random_lake(**options):
    return gymnasium.make("FrozenLake-v1", **options)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: wrappers.NormalizeObservation(gymnasium.make("CartPole-v1")),
        lambda: minigrid.wrappers.ActionBonus(gymnasium.make("MiniGrid-Empty-5x5-v0")),
        lambda: make_random_lake(desc=generate_random_map(30, p=0.98)),
        lambda: make_random_lake(map_name=None),
        lambda: Clock(spaces.Box(0, 1), lambda _: np.random.default_rng().random(1, np.float32)),
    ],
)
def test_episodes_that_the_seed_does_not_determine_are_refused(make_env):
    with pytest.raises(ValueError, match="seed does not determine"):
        jb.envs.from_gymnasium(make_env, horizon=20)


def test_simulators_that_share_state_are_refused():
    def make_env():
        simulator = Drift(collections.Counter())
        simulator.position = shared_position
        return simulator

    shared_position = np.zeros(1)
    with pytest.raises(ValueError, match="seed does not determine"):
        jb.envs.from_gymnasium(make_env, horizon=2)


@pytest.mark.parametrize("module", [np.random, random])
@pytest.mark.parametrize("seeds_itself", [False, True])
def test_the_seed_determines_the_samples_of_a_global_generator(module, seeds_itself):
    class GlobalNoise(Clock):
        def reset(self, *, seed=None, options=None):
            if seeds_itself:
                module.seed(seed)
            return super().reset(seed=seed)

    def make_env():
        return GlobalNoise(spaces.Box(0, 1, ()), lambda time: time and module.random())

    module.seed(0)
    expected_sample = module.random()
    module.seed(0)
    env = jb.envs.from_gymnasium(make_env, horizon=2)
    obs, _ = step_pool(env, [(0, 1), (0, 2)])
    assert obs[0] != obs[1] == step_pool(env, [(0, 2)])[0][0]
    assert module.random() == expected_sample


def test_a_replay_that_differs_is_refused():
    counter = itertools.repeat(0)
    env = jb.envs.from_gymnasium(
        lambda: Clock(observe=lambda _: next(counter)), horizon=2, max_simulators=1
    )
    counter = itertools.count()
    with pytest.raises(ValueError, match="observation differs at step 0"):
        step_pool(env, [(0, 0), (0, 1)])


def test_minigrid_is_observed_without_its_constant_mission():
    simulator = gymnasium.make("MiniGrid-DoorKey-5x5-v0")
    env = jb.envs.from_gymnasium(lambda: gymnasium.make(simulator.spec), horizon=20)
    simulator.reset(seed=7)
    obs = simulator.step(0)[0]
    expected = np.concatenate([np.eye(4)[obs["direction"]], obs["image"].ravel()])
    np.testing.assert_array_equal(step_pool(env, [(0, 7)])[0][0], expected)


def test_a_varying_mission_is_refused_by_its_key_unless_the_layout_is_fixed():
    def make_env():
        return gymnasium.make("MiniGrid-GoToDoor-5x5-v0")

    with pytest.raises(ValueError, match=r"observation\['mission'\] varies, from 'go to"):
        jb.envs.from_gymnasium(make_env, horizon=5)
    env = jb.envs.from_gymnasium(make_env, horizon=5, reset_seed=3)
    obs, _ = step_pool(env, [(0, seed) for seed in range(8)])
    assert len(np.unique(obs, axis=0)) == 1


def test_reset_seed_fixes_the_start_but_not_the_transitions():
    def make_env():
        return gymnasium.make("Taxi-v4", is_rainy=True)

    seeds = [(0, seed) for seed in range(40)]
    env = jb.envs.from_gymnasium(make_env, horizon=2, reset_seed=1)
    assert set(env.simulators.reset(np.uint32(seeds))) == {make_env().reset(seed=1)[0]}
    assert len(set(step_pool(env, seeds)[0])) > 1


def test_unsupported_simulators_are_refused():
    with pytest.raises(ValueError, match=r"Discrete actions.*Box.*continuous"):
        jb.envs.from_gymnasium(lambda: gymnasium.make("Pendulum-v1"), horizon=3)
    shared = gymnasium.make("FrozenLake-v1")
    with pytest.raises(TypeError, match="make_env must be a function"):
        jb.envs.from_gymnasium(shared, horizon=3)
    with pytest.raises(ValueError, match="a new simulator on every call"):
        jb.envs.from_gymnasium(lambda: shared, horizon=3)
    with pytest.raises(ValueError, match=r"observation\['text'\] is a CustomText"):
        adapt_clock(spaces.Dict(text=CustomText()))
    space = spaces.Tuple([spaces.Discrete(3), spaces.Sequence(spaces.Discrete(2), stack=True)])
    with pytest.raises(ValueError, match=r"observation\[1\] varies"):
        adapt_clock(space, lambda time: (time, np.zeros(time + 2, int)))
    with pytest.raises(ValueError, match=r"one number, but has shape \(2,\)"):
        adapt_clock(reward=np.ones(2))
    with pytest.raises(ValueError, match=r"shape \(\), but observation_space has shape \(2,\)"):
        adapt_clock(spaces.Box(0, 2, (2,)))
