"""`to_gymnasium`."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.utils.env_checker import check_env

import jaxrl_bmdp as jb
from tests.envs.exports import END_CASES, Counter

KEY = jax.random.key(0)


def make_lock(**options):
    return jb.envs.comb_lock(KEY, horizon=5, **options)


@pytest.mark.parametrize(
    "make_env", [make_lock, lambda: jb.envs.tabular(make_lock()), lambda: jb.envs.pixel_world(KEY)]
)
def test_exported_environments_pass_the_gymnasium_checker(make_env, monkeypatch):
    monkeypatch.setitem(gymnasium.Env.metadata, "render_modes", ["human"])  # As gymnax does.
    check_env(jb.envs.to_gymnasium(make_env()))


def test_the_correct_actions_earn_the_reward_and_then_a_reset_is_required():
    lock = jb.envs.tabular(make_lock())
    env = jb.envs.to_gymnasium(lock)
    obs, _ = env.reset(seed=0)
    with pytest.raises(ValueError, match="action must be an int from 0 to 9"):
        env.step(10)
    log = []
    for correct_actions in np.asarray(lock.model.transitions)[..., 0].argmax(-1):
        obs, reward, terminated, truncated, _ = env.step(correct_actions[obs])
        log.append((reward, terminated, truncated))
    assert log == [(0, False, False)] * 4 + [(1, True, False)]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


@pytest.mark.parametrize(("start", "actions", "expected"), END_CASES)
def test_termination_is_reported_apart_from_truncation(start, actions, expected):
    env = jb.envs.to_gymnasium(Counter(start))
    env.reset(seed=0)
    assert [env.step(action)[1:4] for action in actions] == expected
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


def test_the_spec_and_the_spaces_serve_gymnasium_wrappers():
    env = jb.envs.to_gymnasium(make_lock())
    obs, _ = env.reset(seed=0)
    rebuilt = gymnasium.make(env.spec, render_mode=None)
    np.testing.assert_array_equal(rebuilt.reset(seed=0)[0], obs)
    np.testing.assert_array_equal(gymnasium.make_vec(env.spec, 2).reset(seed=0)[0][0], obs)
    assert wrappers.TimeAwareObservation(env).max_timesteps == 5
    rescaled = wrappers.RescaleObservation(env, np.float32(-1), np.float32(1)).reset(seed=0)[0]
    np.testing.assert_allclose(rescaled * env.observation_space.high, obs, atol=1e-5)
    with pytest.raises(ValueError, match="render_mode must be None"):
        env.spec.entry_point(render_mode="human")


@pytest.mark.parametrize("noise", [0.0, 5.0])
def test_the_observation_space_contains_the_observations(noise):
    lock = make_lock(noise=noise, distractors=3, nonlinear=True)
    obs = jb.rollout(KEY, lock, jb.Uniform(10), episodes=200).observations
    assert np.abs(obs).max() <= jb.envs.to_gymnasium(lock).observation_space.high.min()


def test_each_episode_uses_the_current_values_of_captured_variables():
    class Constant:
        horizon, num_actions = 1, 2

        def reset(self, key):
            return np.int32(0), ()

        def step(self, key, state, action):
            return action, state, np.float32(reward)

    reward = 0.0
    env = jb.envs.to_gymnasium(Constant())
    assert env.spec.id == "jaxrl_bmdp/Constant"
    for reward in (1.0, 2.0):
        env.reset(seed=0)
        assert env.step(0)[1] == reward
