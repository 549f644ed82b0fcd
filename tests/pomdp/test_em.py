"""Forward-backward against enumeration, EM against a known model, and the goodness-of-fit test."""

import itertools

import jax
import numpy as np
import pytest

import jaxrl_bmdp as jb
from jaxrl_bmdp import pomdp
from jaxrl_bmdp.pomdp import em
from jaxrl_bmdp.pomdp.goodness_of_fit import assess_predictions, predict_episodes


@pytest.mark.parametrize("layer_count", [1, 3])
def test_forward_backward_equals_enumeration(layer_count):
    rng = np.random.default_rng(0)
    start, transitions = rng.dirichlet(np.ones(3)), rng.dirichlet(np.ones(3), (layer_count, 2, 3))
    actions, likelihoods = rng.integers(2, size=(3, 2)), rng.random((4, 2, 3))
    weights = np.array([1.0, 0.5])
    posterior = jax.jit(em.run_forward_backward)(start, transitions, actions, likelihoods, weights)

    counts = np.zeros((3, 2, 3, 3))
    paths = np.array(list(itertools.product(range(3), repeat=4)))
    for episode in range(2):
        index = actions[:, episode], paths[:, :-1], paths[:, 1:]
        joint = start[paths[:, 0]] * transitions[np.arange(3) % layer_count, *index].prod(1)
        joint *= likelihoods[np.arange(4), episode, paths].prod(1)
        assert posterior.log_likelihoods[episode] == pytest.approx(np.log(joint.sum()), abs=1e-5)
        joint /= joint.sum()
        states = np.einsum("p,pts->ts", joint, np.eye(3)[paths])
        np.testing.assert_allclose(posterior.states[:, episode], states, atol=1e-5)
        np.add.at(counts, (np.arange(3), *index), weights[episode] * joint[:, None])
    np.testing.assert_allclose(posterior.transition_counts, counts, atol=1e-5)


def test_impossible_evidence_is_ignored():
    likelihoods = np.tile([0.0, 1.0], (4, 1, 1))
    posterior = jax.jit(em.run_forward_backward)(
        np.array([1.0, 0.0]), np.eye(2)[None, None], np.zeros((3, 1), int), likelihoods
    )
    np.testing.assert_array_equal(posterior.states, 1 - likelihoods)
    assert np.isfinite(posterior.log_likelihoods).all()


@pytest.fixture(scope="module")
def tiger_episodes():
    return jb.rollout(jax.random.key(0), pomdp.tiger(), jb.Uniform(3), episodes=4000)


def test_em_recovers_tiger(tiger_episodes):
    tiger, rewards = pomdp.tiger(), tiger_episodes.rewards.T
    symbols, actions = tiger_episodes.observations.T, tiger_episodes.actions.T
    batch = em.SymbolBatch(symbols, actions, rewards, np.int32(rewards > 0), np.ones(4000))
    uniform = np.full((1, 3, 2, 2), 0.5)
    biased = uniform + np.array([[0.1, -0.1], [-0.1, 0.1]])
    initial = em.Tables(tiger.start, biased, uniform[0, 0], biased, uniform, uniform[..., 0])
    model = jax.jit(em.run_em)(initial, batch, 100).to_model(5)
    np.testing.assert_allclose(model.transitions, tiger.transitions, atol=0.04)
    np.testing.assert_allclose(model.emissions, tiger.emissions, atol=0.04)
    np.testing.assert_allclose(model.rewards, tiger.rewards, atol=5)


@jax.jit
def assess_model(model, episodes, mask):
    return assess_predictions(predict_episodes(model, episodes), episodes, 3, mask)


def test_only_a_wrong_model_is_rejected(tiger_episodes):
    tiger, mask = pomdp.tiger(), np.ones(4000, bool)
    assert not assess_model(tiger, tiger_episodes, mask).is_rejected

    memoryless = tiger.replace(transitions=np.full_like(tiger.transitions, 0.5))
    assert assess_model(memoryless, tiger_episodes, mask).observation_evidence > 0
    assert not assess_model(memoryless, tiger_episodes, np.arange(4000) < 10).is_rejected

    swapped = assess_model(tiger.replace(rewards=tiger.rewards[..., ::-1]), tiger_episodes, mask)
    assert swapped.observation_evidence < 0 < swapped.reward_evidence
