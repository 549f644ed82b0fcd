import jax
import numpy as np
import pytest
import scipy

import jaxrl_bmdp as jb
from tests.toys import assert_same, forward

KEY = jax.random.key(0)
HORIZON, DEAD, CHAIN = 5, 2, 3


def make_lock(**options):
    return jb.envs.comb_lock(KEY, horizon=HORIZON, **options)


def get_correct_actions(env):
    """`[H, 2]` the correct action of each good state."""
    return np.asarray(env.model.transitions)[:, :2, :, 0].argmax(-1)


def invert_rotation(observations):
    """Inverts the rotation."""
    size = observations.shape[-1]
    return np.asarray(observations) @ scipy.linalg.hadamard(size) / size


def play_uniformly(env):
    return jax.device_get(jb.rollout(KEY, env, jb.Uniform(env.num_actions), episodes=4000))


@pytest.mark.parametrize("dense", [False, True])
def test_the_latent_model_is_the_published_one(dense):
    env = make_lock(dense=dense)
    model, correct_actions = jax.device_get(env.model), get_correct_actions(env)
    assert model.start.tolist() == [0.5, 0.5, 0]
    assert model.transitions.shape == (HORIZON, 3, 10, 3)
    for index in np.ndindex(HORIZON, 3, 10):
        layer, state, action = index
        if state == DEAD:
            expected = [0, 0, 1], 0
        elif action == correct_actions[layer, state]:
            expected = [0.5, 0.5, 0], 1 if layer == HORIZON - 1 else 0.1 * dense
        else:
            expected = [0, 0, 1], 0 if dense else 0.05
        assert model.transitions[index].tolist() == expected[0]
        assert model.rewards[index] == pytest.approx(expected[1])


def test_an_incorrect_action_has_reward_one_tenth_or_zero():
    trajectories = play_uniformly(make_lock())
    states = invert_rotation(trajectories.observations)[..., :3].argmax(-1)
    rewards = trajectories.rewards[:, 0][states[:, 1] == DEAD]
    np.testing.assert_allclose(np.unique(rewards), [0, 0.1])
    assert (rewards > 0).mean() == pytest.approx(0.5, abs=0.03)


def test_correct_actions_are_sampled_uniformly_and_for_each_state():
    first, repeated, other = (
        get_correct_actions(jb.envs.comb_lock(jax.random.key(seed), horizon=1000))
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, repeated)
    np.testing.assert_allclose(np.bincount(first.ravel()) / first.size, 0.1, atol=0.03)
    assert (first == other).mean() == pytest.approx(0.1, abs=0.03)
    assert (first[:, 0] == first[:, 1]).mean() == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("options", [{}, {"dense": True}, {"side_chain": True}])
def test_constant_policies_fail(options):
    for seed in range(10):
        model = jb.envs.comb_lock(jax.random.key(seed), horizon=HORIZON, **options).model
        for action in range(10):
            assert forward(model, np.full((HORIZON, model.num_states), action))[1] < 0.35


@pytest.mark.parametrize(("horizon", "size"), [(4, 8), (5, 16), (12, 16), (13, 32), (100, 128)])
def test_the_observation_size_is_the_next_power_of_two(horizon, size):
    shapes = jax.eval_shape(lambda key: jb.envs.comb_lock(key, horizon=horizon).reset(key), KEY)
    assert shapes[0].shape == (size,)


def test_observations_are_noisy_one_hot_entries_rotated():
    entries = invert_rotation(play_uniformly(make_lock()).observations)
    signal = np.zeros_like(entries)
    signal[..., :3] = np.eye(3)[entries[..., :3].argmax(-1)]
    signal[..., 3 : HORIZON + 4] = np.eye(HORIZON + 1)
    noise = (entries - signal).reshape(-1, 16)
    expected = np.diag(np.arange(16) < HORIZON + 3) * 0.1**2
    np.testing.assert_allclose(noise.T @ noise / len(noise), expected, atol=4e-4)


def test_distractors_start_uniform_and_flip_with_probability_one_tenth():
    trajectories = play_uniformly(make_lock(distractors=10))
    noisy = invert_rotation(trajectories.observations)[..., HORIZON + 4 : HORIZON + 14]
    bits = noisy > 0.5
    flips = bits[:, 1:] != bits[:, :-1]
    assert (noisy - bits).std() == pytest.approx(0.1, abs=0.003)
    np.testing.assert_allclose(bits.mean(axis=(0, 2)), 0.5, atol=0.015)
    for action in range(10):
        assert flips[trajectories.actions == action].mean() == pytest.approx(0.1, abs=0.01)
    np.testing.assert_allclose(np.corrcoef(flips.reshape(-1, 10).T), np.eye(10), atol=0.04)


def test_nonlinear_states_have_equal_means():
    entries = invert_rotation(play_uniformly(make_lock(nonlinear=True)).observations)[:, 0, :3]
    np.testing.assert_allclose(entries.mean(0), 0, atol=0.05)
    assert np.abs(entries).max(-1).mean() == pytest.approx(1, abs=0.02)


def test_the_side_chain_decays_and_one_state_is_unreachable():
    env = make_lock(side_chain=True)
    best = np.asarray(jb.analysis.best_reach(env))
    np.testing.assert_allclose(best[:, CHAIN], [0, 1, 1 / 2, 1 / 4, 1 / 8])
    assert not best[:, CHAIN + 1].any()
    assert np.asarray(env.model.transitions)[0, :2, :, CHAIN].sum(-1).tolist() == [1, 1]
    assert jb.analysis.optimal_value(env) == 1


def test_the_simplex_lock_resamples_the_state_from_the_observed_entries():
    env = jb.envs.simplex_lock(KEY, horizon=HORIZON, noise=0.5)

    def take_first_step(key):
        reset_key, step_key = jax.random.split(key)
        obs, state, _ = env.step(step_key, env.reset(reset_key)[1], 0)
        return obs, state.latent

    obs, latent = jax.device_get(jax.jit(jax.vmap(take_first_step))(jax.random.split(KEY, 20_000)))
    probabilities = scipy.special.softmax(invert_rotation(obs)[:, :3] / 0.2, axis=-1)
    mode_frequency = (latent == probabilities.argmax(-1)).mean()
    assert mode_frequency == pytest.approx(probabilities.max(-1).mean(), abs=0.01)
    np.testing.assert_allclose(np.eye(3)[latent].mean(0), probabilities.mean(0), atol=0.01)


def test_locks_can_be_sampled_under_vmap():
    batch = jax.vmap(lambda key: jb.envs.comb_lock(key, horizon=HORIZON))(KEY[None])
    assert batch.horizon == HORIZON
    assert_same(jb.take(batch.model, 0), make_lock().model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_actions": 1}, "num_actions must be at least 2"),
        ({"good_states": 0}, "good_states must be at least 1"),
        ({"noise": -1}, "noise must be finite"),
        ({"noise": np.nan}, "noise must be finite"),
        ({"distractors": -1}, "distractors must be at least 0"),
        ({"distractor": 1}, r"unknown options \['distractor'\]"),
        ({"noise": 1, "emission": jb.envs.Tabular()}, "pass it alone"),
        ({"emission": "tabular"}, "emission must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_lock(**options)


@pytest.mark.parametrize(("horizon", "distractors"), [(60, 0), (61, 0), (100, 10), (300, 3)])
def test_long_observations_are_rotated_by_the_whole_hadamard_matrix(horizon, distractors):
    env = jb.envs.comb_lock(KEY, horizon=horizon, noise=0.0, distractors=distractors)
    bits = np.arange(distractors) % 2 == 0
    obs, _ = jax.jit(env.emission.emit)(KEY, bits, 1, horizon - 1)
    expected = np.r_[0, 1, 0, np.arange(horizon + 1) == horizon - 1, bits]
    np.testing.assert_array_equal(
        invert_rotation(obs), np.pad(expected, (0, obs.size - expected.size))
    )
    np.testing.assert_array_equal(env.emission.entries(obs), expected)
