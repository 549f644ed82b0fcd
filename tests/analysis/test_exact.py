import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxrl_bmdp as jb
from jaxrl_bmdp import analysis
from tests.toys import Walk, enumerate_policies, forward, random_model

seeds = st.integers(0, 10_000)
epsilons = st.floats(0.001, 0.4)


def compute_reach_by_brute_force(model, epsilon):
    """Tries every policy, and removes the states below `epsilon` one layer at a time."""
    model = model.replace(transitions=model.transitions.copy())
    for layer in range(model.horizon):
        best = np.max([forward(model, actions)[0] for actions in enumerate_policies(model)], axis=0)
        model.transitions[layer, best[layer] < epsilon] = 0
    return best


@given(seeds)
def test_values_and_probabilities_are_the_best_of_all_policies(seed):
    model = random_model(seed)
    best = max(forward(model, actions)[1] for actions in enumerate_policies(model))
    assert float(analysis.optimal_value(model)) == pytest.approx(best, abs=1e-5)
    np.testing.assert_allclose(
        analysis.best_reach(model), compute_reach_by_brute_force(model, 0), atol=1e-6
    )


@given(seeds, epsilons)
def test_the_truncated_class_matches_brute_force(seed, epsilon):
    model = random_model(seed)
    expected = compute_reach_by_brute_force(model, epsilon)
    assume(np.abs(expected - epsilon).min() > 1e-6)  # Rounding decides a tie.
    np.testing.assert_allclose(
        analysis.truncated_reach(model, epsilon=epsilon), expected, atol=1e-6
    )
    assert np.array_equal(analysis.reachable_set(model, epsilon=epsilon), expected >= epsilon)


@given(seeds, epsilons)
def test_lemma_4_2_truncation_costs_at_most_epsilon_for_each_state(seed, epsilon):
    model = random_model(seed, horizon=5, states=6, concentration=0.1)
    best = np.asarray(analysis.best_reach(model))
    truncated = np.asarray(analysis.truncated_reach(model, epsilon=epsilon))
    # The lemma counts every state. Its proof counts only those truncated in earlier layers.
    truncated_counts = (truncated < epsilon).sum(axis=1, keepdims=True)
    assert (truncated <= best + 1e-6).all()
    assert (
        best <= truncated + epsilon * (truncated_counts.cumsum(axis=0) - truncated_counts) + 1e-6
    ).all()


def test_the_side_chain_leaves_the_reachable_set():
    env = jb.envs.comb_lock(jax.random.key(0), horizon=8, side_chain=True)
    chain = np.asarray(analysis.truncated_reach(env, epsilon=0.1))[:, 3]
    np.testing.assert_allclose(chain, [0, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 0, 0])


def test_bad_input_is_named():
    with pytest.raises(TypeError, match=r"env \(Walk\) has no known latent model"):
        analysis.optimal_value(Walk())
    with pytest.raises(ValueError, match="epsilon must be from 0 to 1"):
        analysis.reachable_set(random_model(0), epsilon=-0.1)
