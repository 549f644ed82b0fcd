"""The paper's lemmas, against sums over every path of states."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from jaxrl_bmdp import pomdp
from tests.pomdp import brute_force

SEEDS = st.integers(0, 999)
HORIZON = 4
forward_emission = jax.jit(pomdp.forward_emission, static_argnames="future")
bellman_operator = jax.jit(pomdp.bellman_operator, static_argnames="future")
embedding = jax.jit(pomdp.embedding, static_argnames="future")
window_density = jax.jit(pomdp.window_density, static_argnames=("future", "past"))
bellman_loss = jax.jit(pomdp.bellman_loss, static_argnames=("future", "past"))
future_sufficiency = jax.jit(pomdp.future_sufficiency, static_argnames="future")


def list_sequences(length, size=2):
    return list(itertools.product(range(size), repeat=length))


def make_sufficient_model(seed, future=1):
    """Three states and two symbols, or at k = 0 three symbols, with a well-conditioned U."""
    model = brute_force.make_random_model(
        seed, HORIZON, symbols=2 if future else 3, concentration=0.4
    )
    assume(all(future_sufficiency(model, h, future=future) < 100 for h in range(HORIZON)))
    return model


def get_first_roll_in(model):
    return np.outer([1, 0], model.start)


@given(SEEDS)
def test_lemma_d2_u_holds_the_probability_of_each_window(seed):
    model = brute_force.make_random_model(seed, HORIZON)
    windows = itertools.product(list_sequences(2), list_sequences(3))
    expected = [brute_force.compute_joint(model, obs, actions).sum() for actions, obs in windows]
    np.testing.assert_allclose(
        forward_emission(model, 0, future=2)[0] @ model.start, expected, atol=1e-6
    )


@given(SEEDS)
def test_lemma_3_6_the_inverse_recovers_states_from_rank_d_alone(seed):
    rng = np.random.default_rng(seed)
    features = rng.dirichlet(np.full(5, 0.3), 2)
    model = brute_force.make_random_model(seed, states=5, symbols=3, concentration=0.4)
    model = model.replace(transitions=rng.dirichlet([1, 1], (3, 2, 5)) @ features)
    assume(future_sufficiency(model, 2, future=0, features=features) < 100)
    assert future_sufficiency(model, 2, future=0) == np.inf
    states = sum(brute_force.compute_joint(model, obs, (0, 1)) for obs in list_sequences(3, 3))
    forward = forward_emission(model, 2, future=0)[1]
    recovered = pomdp.pseudo_inverse(forward, features) @ forward @ states
    np.testing.assert_allclose(recovered, states, atol=1e-4)


@pytest.mark.parametrize("future", [0, 1, 2])
@given(SEEDS)
def test_lemma_3_8_the_embedding_gives_the_probability_of_a_history(future, seed):
    model, rng = make_sufficient_model(seed, future), np.random.default_rng(seed)
    observations, actions = rng.integers(2, size=(2, HORIZON))
    total = embedding(model, observations, actions, future=future).sum() / 2**future
    assert total == pytest.approx(
        brute_force.compute_joint(model, observations, actions[:-1]).sum(), abs=1e-4
    )


@given(SEEDS)
def test_lemma_d5_a_product_of_operators_gives_the_probability_of_a_trajectory(seed):
    model, rng = make_sufficient_model(seed), np.random.default_rng(seed)
    observations, actions = rng.integers(2, size=4), rng.integers(2, size=3)
    density = pomdp.first_density(model, future=1)
    for layer, action in enumerate(actions):
        operator = bellman_operator(model, layer, future=1)
        density = operator[actions[layer - 1], action, observations[layer]] @ density
    by_dummy_action = density.reshape(2, 2, 2)[:, observations[-1]].sum(-1)
    expected = brute_force.compute_joint(model, observations, actions).sum()
    np.testing.assert_allclose(by_dummy_action, expected, atol=1e-4)


@pytest.mark.parametrize("past", [1, 2])
@given(st.integers(0, 149))
def test_identity_3_8_the_operator_maps_x_to_y(past, seed):
    model, length = make_sufficient_model(seed), past + 2
    density = np.array(
        [
            [
                brute_force.compute_joint(model, obs, actions).sum()
                for obs in list_sequences(length + 1)
            ]
            for actions in list_sequences(length)
        ]
    )
    computed = window_density(model, past, get_first_roll_in(model), future=1, past=past)
    np.testing.assert_allclose(computed, density, atol=1e-6)
    before, after = pomdp.density_maps(density, num_actions=2, num_observations=2, past=past)
    mapped = np.einsum("paoyz,pwz->pwaoy", bellman_operator(model, past, future=1), before)
    np.testing.assert_allclose(mapped, after, atol=1e-4)


@given(SEEDS)
def test_the_loss_is_zero_only_for_the_true_dynamics_even_in_padded_windows(seed):
    model = make_sufficient_model(seed)
    roll_in = np.random.default_rng(seed).dirichlet(np.ones(6)).reshape(2, 3)
    permuted = model.replace(transitions=model.transitions[:, ::-1])
    for layer in range(HORIZON):
        density = window_density(model, layer, roll_in, future=1, past=1)
        assert bellman_loss(model, layer, density, future=1, past=1) < 1e-3
    density = window_density(model, 1, roll_in, future=1, past=1)
    assert bellman_loss(permuted, 1, density, future=1, past=1) > 1e-2


@given(SEEDS)
def test_lemma_d8_operator_errors_bound_the_difference_in_value(seed):
    model = make_sufficient_model(seed)
    other = brute_force.make_random_model(seed + 1, HORIZON)
    perturbed = jax.tree.map(lambda a, b: 0.999 * a + 0.001 * b, model, other)
    rng = np.random.default_rng(seed)
    rewards, table = rng.uniform(size=2), rng.integers(2, size=(HORIZON, 2))
    operators = [
        [np.asarray(bellman_operator(each, h, future=1)) for h in range(HORIZON - 1)]
        for each in (model, perturbed)
    ]
    first_densities = [
        np.asarray(pomdp.first_density(each, future=1)) for each in (model, perturbed)
    ]

    def compute_value(model):
        probabilities = (
            (brute_force.compute_joint(model, obs, table[range(HORIZON - 1), obs[:-1]]).sum(), obs)
            for obs in list_sequences(HORIZON)
        )
        return sum(probability * rewards[list(obs)].sum() for probability, obs in probabilities)

    def sum_errors(layer, previous, density):
        total = 0.0
        for obs in range(2) if layer < HORIZON - 1 else ():
            original, changed = (
                each[layer][previous, table[layer, obs], obs] for each in operators
            )
            total += np.abs((original - changed) @ density).sum()
            total += sum_errors(layer + 1, table[layer, obs], changed @ density)
        return total

    nu = max(future_sufficiency(model, layer, future=1) for layer in range(HORIZON))
    distance = np.abs(first_densities[0] - first_densities[1]).sum() + sum_errors(
        0, 0, first_densities[1]
    )
    assert (
        0
        < abs(compute_value(model) - compute_value(perturbed))
        <= nu * np.sqrt(3) * HORIZON * distance
    )


def test_the_sufficiency_constants_match_their_closed_forms():
    emissions = [[0.85, 0.15], [0.15, 0.85]]
    model = pomdp.make_model(
        start=[0.5, 0.5], transitions=[np.eye(2)], emissions=emissions, rewards=[[0, 0]], horizon=4
    )
    gamma = functools.partial(pomdp.past_sufficiency, model, roll_in=jnp.full((1, 2), 0.5))
    assert future_sufficiency(model, 1, future=0) == pytest.approx(1 / 0.7)
    assert gamma(2, past=1) == pytest.approx(1 / 0.7)
    two_step_emissions = np.einsum("so,sp->ops", emissions, emissions).reshape(4, 2)
    assert gamma(2, past=2) == pytest.approx(
        np.abs(np.linalg.pinv(two_step_emissions)).sum(0).max()
    )
    assert gamma(0, past=1) == np.inf
