import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_bmdp as jb
from jaxrl_bmdp import pomdp
from tests.pomdp import brute_force

KEY = jax.random.key(0)
SEEDS = st.integers(0, 10_000)
PLANE = pomdp.make_model(
    start=[0.5, 0.5],
    transitions=[np.eye(2)],
    emissions=np.eye(2),
    rewards=[[0, 1]],
    horizon=2,
    basis=pomdp.Gaussians(3 * np.eye(2), np.ones((2, 2))),
)
jitted_filter = jax.jit(pomdp.Model.filter)


@given(SEEDS)
def test_the_filter_matches_a_sum_over_paths(seed):
    model, rng = brute_force.make_random_model(seed), np.random.default_rng(seed)
    observations, actions = rng.integers(2, size=4), rng.integers(2, size=3)
    beliefs, log_likelihood = jitted_filter(model, observations, actions)
    joint = brute_force.compute_joint(model, observations, actions)
    np.testing.assert_allclose(beliefs[-1], joint / joint.sum(), atol=1e-5)
    assert log_likelihood == pytest.approx(np.log(joint.sum()), abs=1e-4)


def test_episodes_follow_the_model():
    model = brute_force.make_random_model(1, horizon=2)
    trajectories = jb.rollout(KEY, model, jb.OpenLoop(jnp.array([1, 0])), episodes=40_000)
    for observations in itertools.product(range(2), repeat=3):
        frequency = np.all(np.asarray(trajectories.observations) == observations, axis=1).mean()
        assert frequency == pytest.approx(
            brute_force.compute_joint(model, observations, (1, 0)).sum(), abs=0.01
        )
    expected = brute_force.compute_history_value(model, lambda _, actions: [1 - len(actions)])
    assert trajectories.rewards.sum(1).mean() == pytest.approx(expected, abs=0.03)


def test_an_impossible_observation_leaves_the_belief_finite():
    beliefs, log_likelihood = pomdp.noisy_lock(KEY).filter(jnp.array([0, 2]), jnp.array([0]))
    np.testing.assert_allclose(beliefs.sum(-1), 1, rtol=1e-5)
    assert -np.inf < log_likelihood < -50


@pytest.mark.parametrize(
    ("model", "observations", "actions", "message"),
    [
        (pomdp.tiger(), [0, 7], [0], "observations must be from 0 to 1"),
        (pomdp.tiger(), [0, -1], [0], "observations must be from 0 to 1"),
        (pomdp.tiger(), [0, 2**32], [0], "observations must be from 0 to 1"),
        (pomdp.tiger(), [0, 1], [9], "actions must be from 0 to 2"),
        (pomdp.tiger(), [0, 1], [0.5], "actions must have an integer dtype"),
        (pomdp.tiger(), [[0, 1], [0, 1]], [0], r"observations has shape \[2\]"),
        (pomdp.tiger(horizon=1), [0, 0, 0], [0, 0], "horizon is 1"),
        (PLANE, [1.0, 2.0], [0], r"have shape \[2\]"),
        (PLANE, [[0, 0], [0, np.nan]], [0], "observations must be finite"),
    ],
)
def test_the_filter_refuses_input_that_does_not_fit(model, observations, actions, message):
    with pytest.raises(ValueError, match=message):
        model.filter(observations, actions)


def test_the_filter_gives_nan_for_traced_input_that_is_out_of_range():
    model = brute_force.make_random_model(0)
    assert np.isnan(jitted_filter(model, np.array([0, 2, 0, 0]), np.zeros(3, int))[1])
    assert np.isnan(jitted_filter(model, np.zeros(4, int), np.array([0, -1, 0]))[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.update(model.start, 3, 0, 1), "action must be from 0 to 2"),
        (lambda model: model.update(model.start, 0, 2, 1), "obs must be from 0 to 1"),
        (lambda model: model.update(model.start, 0, 0, 6), "layer must be from 0 to 5"),
        (lambda model: model.update(np.ones(1), 0, 0, 1), r"belief must have shape \[2\]"),
        (lambda model: model.step(KEY, (0, 0), 3), "action must be from 0 to 2"),
        (lambda model: pomdp.embedding(model, [2], [0], future=1), "observations must be from"),
        (lambda model: pomdp.embedding(model, [0], [3], future=1), "actions must be from"),
        (lambda model: model.replace(discount=1.01), "discount must be from 0 to 1"),
        (lambda _: PLANE.basis.sample(KEY, 2), "index must be from 0 to 1"),
        (lambda _: PLANE.basis.log_densities(np.ones(1)), "last axis of size 2"),
    ],
)
def test_other_methods_refuse_input_that_is_out_of_range(call, message):
    with pytest.raises(ValueError, match=message):
        call(pomdp.tiger())


def test_the_low_rank_filter_is_calibrated_on_continuous_states():
    env = pomdp.beacons(horizon=3)
    trajectories = jb.rollout(KEY, env, jb.OpenLoop(jnp.arange(3)), episodes=8000)
    beliefs, _ = jax.jit(jax.vmap(env.filter))(
        trajectories.observations[:, :3], trajectories.actions[:, :2]
    )
    probabilities, rewards = np.asarray(beliefs[:, -1, 2]), np.asarray(trajectories.rewards[:, -1])
    for group in (probabilities < 0.2, abs(probabilities - 0.5) < 0.3, probabilities > 0.8):
        assert rewards[group].mean() == pytest.approx(probabilities[group].mean(), abs=0.03)


def test_the_low_rank_likelihood_matches_its_closed_form():
    env, obs = pomdp.beacons(), np.array([[0.4, -1.1]])
    variance = env.noise**2 + 0.25**2
    densities = np.exp(-((obs - env.factors.means) ** 2).sum(1) / (2 * variance))
    expected = np.log(densities.mean() / (2 * np.pi * variance))
    assert env.filter(obs, np.zeros(0, int))[1] == pytest.approx(expected, abs=1e-3)


def test_locks_differ_by_key_and_resist_constant_policies():
    first, second = (pomdp.noisy_lock(jax.random.key(seed)) for seed in (1, 2))
    assert not np.array_equal(first.transitions, second.transitions)
    for action in range(4):
        assert jb.evaluate(KEY, first, jb.OpenLoop(jnp.full(9, action))).mean_return == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": [0.5, 0.6]}, "start must hold probabilities"),
        ({"transitions": [[[1.5, -0.5], [0, 1]]]}, "transitions must hold probabilities"),
        ({"transitions": np.eye(2)}, "transitions must be at least"),
        ({"rewards": [[0, np.nan]]}, "rewards must be finite"),
        ({"rewards": [[0], [1]]}, r"rewards must have shape \[1, 2\]"),
        ({"basis": pomdp.Gaussians(np.eye(2), np.eye(2))}, "scales must be positive"),
        ({"discount": -0.1}, "discount must be from 0 to 1"),
        ({"horizon": None}, "pass horizon"),
        ({"horizon": 0}, "horizon must be at least 1"),
    ],
)
def test_bad_arrays_are_named(change, message):
    arrays = {"start": [1, 0], "transitions": [np.eye(2)], "emissions": np.eye(2)}
    with pytest.raises(ValueError, match=message):
        pomdp.make_model(**arrays | {"rewards": [[0, 1]], "horizon": 3} | change)
