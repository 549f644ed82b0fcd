import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_bmdp as jb
from jaxrl_bmdp import pomdp
from jaxrl_bmdp.pomdp.planning import host_scan
from tests.pomdp import brute_force

KEY = jax.random.key(0)
SEEDS = st.integers(0, 499)


@given(SEEDS, st.integers(1, 3), st.floats(0, 1))
def test_an_exact_plan_matches_brute_force_and_earns_its_value(seed, horizon, discount):
    model = brute_force.make_random_model(seed, horizon, symbols=3, discount=discount)
    result = pomdp.plan(model)
    assert result.exact
    assert result.upper_bound == result.value
    assert result.value == pytest.approx(brute_force.compute_optimal_value(model), abs=1e-9)
    assert result.value == pytest.approx(
        brute_force.compute_graph_value(model, result.policy), abs=1e-9
    )


@given(SEEDS)
def test_a_point_based_plan_earns_its_value_even_with_too_few_points(seed):
    model = brute_force.make_random_model(seed, discount=0.8)
    best = brute_force.compute_optimal_value(model)
    few, enough = (pomdp.plan(model, max_beliefs=0, points=points) for points in (2, 48))
    assert not few.exact
    assert few.value == pytest.approx(brute_force.compute_graph_value(model, few.policy), abs=1e-4)
    assert few.value == pytest.approx(float(pomdp.value(model, few.policy)), abs=1e-4)
    assert few.value - 1e-4 <= best <= few.upper_bound + 1e-4
    assert enough.value == pytest.approx(best, abs=1e-4)


def test_equal_beliefs_merge_so_long_horizons_stay_exact():
    result = pomdp.plan(pomdp.tiger(horizon=20), max_beliefs=500)
    assert result.exact
    assert result.value == pytest.approx(20.390826)


@pytest.mark.parametrize("probability", [1e-12, 1e-30, 1e-200])
def test_beliefs_that_differ_by_a_tiny_probability_are_not_merged(probability):
    model = pomdp.make_model(
        start=[1, 0],
        transitions=[[[1, probability], [0, 1]], np.eye(2)],
        emissions=np.ones((2, 1)),
        rewards=np.array([[1, -1000 / probability], [0, -1000 / probability]]),
        horizon=2,
    )
    result = pomdp.plan(model)
    assert (result.value, result.exact) == (1, True)
    assert result.policy.actions[:, 0].tolist() == [1, 0]


def test_a_reward_beyond_single_precision_counts_only_where_it_is_used():
    ones = np.ones((2, 1, 1))
    model = pomdp.make_model(
        start=[1], transitions=ones, emissions=ones, rewards=[[1], [-1e100]], horizon=2
    )
    result = pomdp.plan(model, max_beliefs=0, points=1)
    assert result.value == result.upper_bound == pomdp.value(model, result.policy) == 2
    assert pomdp.value(model, jb.Uniform(2)) == pytest.approx(-1e100)
    overflowed = model.replace(rewards=jnp.array([[[1], [-jnp.inf]]]))
    assert jax.jit(pomdp.value)(overflowed, result.policy) == 2


def test_a_uniform_policy_may_use_fewer_actions_than_the_model_has():
    assert pomdp.value(pomdp.tiger(horizon=3), jb.Uniform(1)) == pytest.approx(-3)


def test_a_graph_that_does_not_fit_the_model_is_refused():
    model, graph = pomdp.tiger(), pomdp.plan(pomdp.tiger()).policy
    for function in (pomdp.value, pomdp.occupancy):
        with pytest.raises(ValueError, match="actions"):
            function(model, graph.replace(actions=graph.actions + 1))
    with pytest.raises(ValueError, match="obs must be from 0 to 1"):
        graph.act(KEY, 0, np.int32(2), 0)
    assert jax.jit(graph.act)(KEY, 0, 2, 0)[0] == -1


def test_a_planned_policy_earns_its_value_in_the_environment():
    model = brute_force.make_random_model(3, discount=0.8)
    result = pomdp.plan(model)
    evaluation = jb.evaluate(KEY, model, result.policy, episodes=20_000)
    assert abs(evaluation.mean_return - result.value) < 4 * evaluation.standard_error


def test_plans_can_be_vmapped():
    plans = jax.vmap(lambda key: pomdp.plan(pomdp.noisy_lock(key), points=8))
    np.testing.assert_allclose(plans(jax.random.split(KEY, 3)).value, 1, rtol=1e-5)


def test_filtering_beats_any_one_observation_on_beacons():
    env = pomdp.beacons()
    result = pomdp.plan(env, points=16)
    assert not result.exact
    assert jb.evaluate(KEY, env, result.policy, episodes=4000).mean_return > 0.89


def test_a_mixture_earns_the_weighted_value():
    model = brute_force.make_random_model(4, discount=0.8)
    actions = jnp.array([[[0], [0], [0]], [[1], [1], [0]]], jnp.int32)
    graphs = pomdp.PolicyGraph(jnp.zeros((2, 3, 1, 2), jnp.int32), actions)
    mixture = pomdp.Mixture(graphs, jnp.array([0.2, 0.8]))
    expected = np.dot(
        [0.2, 0.8], [brute_force.compute_graph_value(model, jb.take(graphs, i)) for i in (0, 1)]
    )
    assert pomdp.value(model, mixture) == pytest.approx(expected, abs=1e-5)
    evaluation = jb.evaluate(KEY, model, mixture, episodes=20_000)
    assert abs(evaluation.mean_return - expected) < 4 * evaluation.standard_error


def test_what_cannot_be_planned_or_valued_is_refused():
    with pytest.raises(TypeError, match=r"must be a pomdp\.Model"):
        pomdp.plan("tiger.pomdp")
    with pytest.raises(ValueError, match="at most 10,000"):
        pomdp.plan(pomdp.tiger(horizon=10**9))
    with pytest.raises(TypeError, match="use evaluate"):
        pomdp.value(pomdp.tiger(), jb.OpenLoop(jnp.zeros(5, int)))
    with pytest.raises(ValueError, match="made for 2 observations"):
        pomdp.value(pomdp.noisy_lock(KEY, horizon=5), pomdp.plan(pomdp.tiger()).policy)


@pytest.mark.parametrize(("timeout", "point_count"), [(0, 2), (1e9, 64)])
def test_a_timeout_abandons_a_sweep_for_a_smaller_one(monkeypatch, timeout, point_count):
    monkeypatch.setattr(host_scan, "MIN_SECONDS", 0)
    model = brute_force.make_random_model(0, discount=0.8)
    result = pomdp.plan(model, max_beliefs=0, points=64, timeout=timeout)
    expected = pomdp.plan(model, max_beliefs=0, points=point_count, sweeps=3 if timeout else 1)
    assert result.policy.actions.shape == (model.horizon, point_count)
    assert result.value == pytest.approx(float(expected.value), abs=1e-5)
    assert result.value == pytest.approx(
        brute_force.compute_graph_value(model, result.policy), abs=1e-4
    )
