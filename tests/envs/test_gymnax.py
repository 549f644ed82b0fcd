"""`from_gymnax` and `to_gymnax`."""

import pytest

pytest.importorskip("gymnax")

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers import FlattenObservationWrapper

import jaxrl_bmdp as jb
from jaxrl_bmdp.core.validation import check_env
from tests.envs.exports import END_CASES, Counter

KEY = jax.random.key(0)
SEA, PARAMS = gymnax.make("DeepSea-bsuite", size=5)
RIGHT = np.diag(SEA.action_mapping)


@struct.dataclass
class CartState(environment.EnvState):
    position: float
    velocity: float


class Cart(environment.Environment):
    """Starts from integer zeros. The velocity becomes a float first, and the position from it."""

    default_params = environment.EnvParams(max_steps_in_episode=3)

    def action_space(self, params):
        return spaces.Discrete(2)

    def reset_env(self, key, params):
        return 0, CartState(time=0, position=0, velocity=0)

    def step_env(self, key, state, action, params):
        state = CartState(state.time + 1, state.position + state.velocity, state.velocity + 0.25)
        return state.position, state, 1.0, False, {}


def play_actions(env, actions=0):
    policy = jb.OpenLoop(np.resize(actions, env.horizon))
    trajectories = jb.rollout(KEY, env, policy, episodes=1)
    return np.asarray(trajectories.observations)[0], np.asarray(trajectories.rewards)[0]


def test_deep_sea_is_rewarded_once_and_never_reset():
    obs, rewards = play_actions(jb.envs.from_gymnax(SEA, PARAMS, horizon=12), RIGHT)
    assert np.argwhere(obs).tolist() == [[layer] * 3 for layer in range(5)]
    np.testing.assert_allclose(rewards, [-0.002] * 4 + [0.998] + [0] * 7, atol=1e-6)


def test_a_truncated_episode_keeps_its_last_observation():
    env = jb.envs.from_gymnax(SEA, PARAMS.replace(max_steps_in_episode=2), horizon=12)
    obs, rewards = play_actions(env, RIGHT)
    assert np.argwhere(obs)[:, 1].tolist() == [0, 1] + [2] * 11
    assert np.flatnonzero(rewards).tolist() == [0, 1]


@pytest.mark.parametrize(("max_steps", "length", "terminated"), [(2, 2, False), (9, 5, True)])
def test_termination_is_apart_from_truncation(max_steps, length, terminated):
    env = jb.envs.from_gymnax(SEA, PARAMS.replace(max_steps_in_episode=max_steps), horizon=12)
    trajectories = jb.rollout(KEY, env, jb.OpenLoop(np.resize(RIGHT, 12)), episodes=1)
    assert (trajectories.lengths[0], trajectories.terminated[0, -1]) == (length, terminated)


@pytest.mark.parametrize(("start", "actions", "expected"), END_CASES)
def test_an_export_reports_termination_apart_from_truncation(start, actions, expected):
    env, params = jb.envs.to_gymnax(Counter(start))
    _, state = env.reset(KEY, params)
    for action, outputs in zip(actions, expected, strict=True):
        obs, state, *actual, _ = env.step(KEY, state, action, params)
        assert tuple(actual) == outputs
    assert obs == start


def test_a_masked_action_is_replaced_and_an_empty_mask_terminates():
    class MaskedCart(Cart):
        def reset_env(self, key, params):
            return {"action_mask": jnp.array([0, 1])}, CartState(0, 0, 0)

        def step_env(self, key, state, action, params):
            return {"action_mask": jnp.array([0, 0])}, state, 1.0 + action, False, {}

    assert play_actions(jb.envs.from_gymnax(MaskedCart(), horizon=2))[1].tolist() == [2, 0]


def test_fields_that_start_as_integers_are_promoted():
    obs, _ = play_actions(jb.envs.from_gymnax(Cart(), horizon=4))
    assert obs.tolist() == [0, 0, 0.25, 0.75, 0.75]


def test_overrides_of_reset_and_step_apply_up_to_the_final_observation():
    class ShiftedCart(Cart):
        def reset(self, key, params=None):
            obs, state = super().reset(key, params)
            return obs + 10, state.replace(velocity=1)

        def step(self, key, state, action, params=None):
            obs, state, reward, terminated, truncated, info = super().step(key, state, action)
            return obs + 10, state, reward + 5 * truncated, terminated, truncated, info

    obs, rewards = play_actions(jb.envs.from_gymnax(ShiftedCart(), horizon=4))
    assert obs.tolist() == [10, 11, 12.25, 13.75, 13.75]
    assert rewards.tolist() == [1, 1, 6, 0]


def test_a_step_whose_reset_cannot_be_disabled_is_refused():
    class InlinedCart(Cart):
        def step(self, key, state, action, params=None):
            return 0, state, 0.0, False, False, {}

    with pytest.raises(TypeError, match=r"InlinedCart.step, which must call step_env"):
        play_actions(jb.envs.from_gymnax(InlinedCart(), horizon=4))


@pytest.mark.parametrize("enable_x64", [False, True])
@pytest.mark.parametrize("name", ["CartPole-v1", "FourRooms-misc", "MemoryChain-bsuite"])
def test_reset_and_step_return_the_same_types(name, enable_x64):
    with jax.enable_x64(enable_x64):
        assert check_env(jb.envs.from_gymnax(gymnax.make(name)[0], horizon=3)).horizon == 3


def test_continuous_actions_and_wrappers_are_refused():
    with pytest.raises(ValueError, match=r"Discrete actions.*Box.*continuous"):
        jb.envs.from_gymnax(*gymnax.make("Pendulum-v1"), horizon=3)
    with pytest.raises(TypeError, match="no wrapper"):
        jb.envs.from_gymnax(FlattenObservationWrapper(SEA), PARAMS, horizon=3)


def test_the_correct_actions_earn_the_reward_and_then_the_exported_lock_resets():
    lock = jb.envs.tabular(jb.envs.comb_lock(KEY, horizon=3))
    correct_actions = np.asarray(lock.model.transitions)[..., 0].argmax(-1)
    env, params = jb.envs.to_gymnax(lock)
    assert (env.action_space(params).n, env.observation_space(params).n) == (10, 3)
    obs, state = env.reset(KEY, params)
    log = []
    for time, key in enumerate(jax.random.split(KEY, 6)):
        action = correct_actions[time % 3, obs]
        obs, state, reward, terminated, _, _ = env.step(key, state, action, params)
        log.append((float(reward), bool(terminated)))
    assert log == [(0, False), (0, False), (1, True)] * 2


@pytest.mark.parametrize("dtype", [None, jnp.float32, jnp.int32, jnp.uint32, jnp.uint8, bool])
def test_exported_spaces_contain_their_samples_and_the_observations(dtype):
    options = {"emission": lambda key, state, layer: jnp.full(2, state, dtype)} if dtype else {}
    env, params = jb.envs.to_gymnax(jb.envs.comb_lock(KEY, horizon=3, **options))
    space = env.observation_space(params)
    obs, state = env.reset(KEY, params)
    assert np.isfinite(space.sample(KEY)).all()
    assert space.contains(space.sample(KEY))
    assert env.state_space(params).contains(state)
    assert np.asarray(obs) in spaces.gymnax_space_to_gym_space(space)
