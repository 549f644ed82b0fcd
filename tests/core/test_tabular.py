import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_bmdp import LatentModel
from jaxrl_bmdp.core.tabular import argmax_with_tolerance
from tests.toys import enumerate_policies, forward, random_model

models = st.integers(0, 10_000).map(random_model)
action_values, value, routes = map(
    jax.jit, (LatentModel.action_values, LatentModel.value, LatentModel.routes)
)


@given(models)
def test_planning_finds_the_best_of_all_policies(model):
    best = max(forward(model, actions)[1] for actions in enumerate_policies(model))
    assert float(value(model)) == pytest.approx(best, abs=1e-5)
    greedy = np.argmax(np.asarray(action_values(model)), axis=-1)
    assert forward(model, greedy)[1] == pytest.approx(best, abs=1e-5)


@given(models)
def test_a_random_policy_is_worth_the_mean_of_its_outcomes(model):
    choices = np.random.default_rng(0).dirichlet([1, 1], (3, 2)).astype(np.float32)
    expected = sum(
        np.take_along_axis(choices, actions[..., None], -1).prod() * forward(model, actions)[1]
        for actions in enumerate_policies(model)
    )
    assert float(value(model, choices)) == pytest.approx(expected, abs=1e-5)


@given(models, st.integers(0, 2))
def test_routes_reach_each_state_as_often_as_any_policy(model, layer):
    best = np.max(
        [forward(model, actions)[0][layer] for actions in enumerate_policies(model)], axis=0
    )
    plans, probabilities = jax.device_get(routes(model, layer))
    np.testing.assert_allclose(probabilities, best, atol=1e-6)
    reached = [forward(model, plan)[0][layer, target] for target, plan in enumerate(plans)]
    np.testing.assert_allclose(reached, best, atol=1e-6)


@pytest.mark.parametrize("value", [-1e6, -1, 1e-20, 0.3, 1e6])
def test_rounding_does_not_break_a_tie_but_a_real_gap_does(value):
    rounded = np.nextafter(np.float32(value), np.float32(np.inf))
    assert argmax_with_tolerance(np.float32([-np.inf, value, rounded])) == 1
    assert argmax_with_tolerance(np.float32([-np.inf, value, value + 1e-5 * abs(value)])) == 2


def test_missing_chance_earns_nothing():
    model = random_model(0)
    leaky = model.replace(transitions=model.transitions / 2, rewards=np.ones_like(model.rewards))
    assert float(value(leaky)) == pytest.approx(1 + 1 / 2 + 1 / 4)
