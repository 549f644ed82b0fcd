"""Action masks, `reset_seed` and the memory of the pool in `from_gymnasium`."""

import collections
import mmap
import random
import sys
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl_bmdp as jb
from jaxrl_bmdp.envs.adapters import simulators


def play_actions(env, actions, episodes=1):
    """`[episodes, H]` rewards and terminated flags, from the callbacks: nothing is compiled."""
    histories = np.uint32([(0, seed, *actions) for seed in range(episodes)])
    obs, steps = env.simulators.reset(histories[:, :2]), []
    has_ended = np.zeros(episodes, bool)
    for layer in range(env.horizon):
        layers = np.where(has_ended, env.horizon, layer)
        obs, rewards, flags = env.simulators.step(histories, layers, obs)
        has_ended |= flags.any(axis=1)
        steps.append((rewards, flags[:, 0]))
    return np.transpose(steps, (1, 2, 0))


class Masked(gymnasium.Env):
    """Publishes `masks[time]` through `source`. The reward is the action, from 1 to 3."""

    action_space = spaces.Discrete(3, start=1)

    def __init__(self, source, masks):
        self.source, self.masks = source, masks
        self.key = "action_mask" if source == "obs" else "other"
        self.observation_space = spaces.Dict({self.key: spaces.MultiBinary(3)})
        if source == "method":
            self.action_masks = lambda: [bool(each) for each in masks[self.time]]

    def observe(self):
        mask = self.masks[self.time]
        if self.source == "obs":
            return {self.key: mask}, {}
        return {self.key: [0] * 3}, {"action_mask": mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe()

    def step(self, action):
        assert self.masks[self.time][action - 1], "masked action"
        self.time += 1
        obs, info = self.observe()
        return obs, action, False, False, info


@pytest.mark.parametrize("source", ["info", "obs", "method"])
def test_a_masked_action_becomes_the_next_allowed_one_and_an_empty_mask_terminates(source):
    masks = [[0, 1, 1], [1, 1, 0], [1, 1, 1], [0, 0, 0]]
    env = jb.envs.from_gymnasium(lambda: gymnasium.Wrapper(Masked(source, masks)), horizon=4)
    rewards, terminated = play_actions(env, [0, 2, 2, 0])
    assert rewards.tolist() == [[2, 1, 3, 0]]
    assert terminated[0, :3].tolist() == [0, 0, 1]


def test_an_empty_mask_at_the_reset_terminates_without_a_step():
    env = jb.envs.from_gymnasium(lambda: Masked("info", [[0, 0, 0]]), horizon=1)
    assert play_actions(env, [0]).ravel().tolist() == [0, 1]


@pytest.mark.parametrize("mask", [[1, 1], [0, -np.inf, 0], [0, 1, 2]])
def test_a_malformed_mask_is_refused(mask):
    with pytest.raises(ValueError, match="a 0 or 1 for each of the 3 actions"):
        jb.envs.from_gymnasium(lambda: Masked("info", [mask]), horizon=1)


@pytest.mark.parametrize(("use_action_mask", "reward"), [(True, -1), (False, -10)])
def test_an_illegal_drop_off_in_taxi_is_masked_unless_disabled(use_action_mask, reward):
    env = jb.envs.from_gymnasium(
        lambda: gymnasium.make("Taxi-v4"), horizon=1, use_action_mask=use_action_mask
    )
    assert play_actions(env, [5])[0].tolist() == [[reward]]


def seed_global(module, seed):
    module.seed(seed)
    return module.random


def seed_nested(seed):
    holder = types.SimpleNamespace(generators={"noise": [np.random.default_rng(seed)]})
    return lambda: holder.generators["noise"][0].random()


SAMPLERS = {
    "generator": lambda env, seed: np.random.default_rng(seed).random,
    "philox": lambda env, seed: np.random.Generator(np.random.Philox(seed)).random,
    "legacy": lambda env, seed: np.random.RandomState(seed).standard_normal,
    "random": lambda env, seed: random.Random(seed).random,
    "nested": lambda env, seed: seed_nested(seed),
    "alias": lambda env, seed: env.np_random.random,
    "seeded-numpy-global": lambda env, seed: seed_global(np.random, seed),
    "seeded-random-global": lambda env, seed: seed_global(random, seed),
    "unseeded-global": lambda env, seed: lambda: np.random.random(),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_reset_seed_fixes_the_samples_of_reset_and_no_later_ones(name):
    class Noise(gymnasium.Env):
        observation_space = action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.sample = SAMPLERS[name](self, seed)
            self.layout = self.sample()
            return 0, {}

        def step(self, action):
            return 0, self.sample() if action else self.layout, False, False, {}

    env = jb.envs.from_gymnasium(Noise, horizon=2, reset_seed=3, max_simulators=4)
    rewards = play_actions(env, [1, 0], episodes=8)[0]
    assert [len(set(column)) for column in rewards.T] == [8, 1]
    np.testing.assert_array_equal(play_actions(env, [1, 0], episodes=8)[0], rewards)


def allocate_native(size):
    buffer = mmap.mmap(-1, size)
    buffer[:: mmap.PAGESIZE] = b"x" * (size // mmap.PAGESIZE)
    return buffer


@pytest.mark.parametrize("allocate", [lambda size: np.ones(size, np.uint8)[::2], allocate_native])
def test_the_pool_fits_its_memory_and_replays_only_the_other_episodes(allocate, monkeypatch):
    if allocate is allocate_native and sys.platform != "linux":
        pytest.skip("native allocations are measured only on Linux")
    size, calls = 2**23, collections.Counter()
    monkeypatch.setattr(simulators, "_MAX_POOL_BYTES", 5.9 * size)

    class Large(gymnasium.Env):
        observation_space = action_space = spaces.Discrete(2)

        def __init__(self):
            calls["init"] += 1

        def reset(self, *, seed=None, options=None):
            calls["reset"] += 1
            self.last_seed, self.table = seed, getattr(self, "table", None)
            self.table = allocate(size) if self.table is None else self.table
            return 0, {}

        def step(self, action):
            return 0, self.last_seed, False, False, {}

    env = jb.envs.from_gymnasium(Large, horizon=3)
    del calls["reset"]
    assert play_actions(env, [0] * 3, episodes=12)[0].T.tolist() == [list(range(12))] * 3
    assert calls == {"init": 5, "reset": 12 + 3 * (12 - 5)}
