"""Forward-backward against enumeration, and the E step against a known model."""

import itertools

import jax
import numpy as np
import pytest

import jaxrl_bmdp as jb
from jaxrl_bmdp import pomdp
from jaxrl_bmdp.pomdp import em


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


def count_tiger_episodes(is_live, padding=0):
    """The expected counts under the true model, with `padding` added to what is not live."""
    tiger = pomdp.tiger()
    episodes = jb.rollout(jax.random.key(0), tiger, jb.Uniform(3), episodes=4000)
    symbols = (episodes.observations.T + padding * ~is_live) % 2
    rewards = episodes.rewards.T + padding * ~is_live[:-1]
    batch = em.SymbolBatch(symbols, episodes.actions.T, rewards, np.int32(rewards > 0), is_live)
    bins = np.eye(2)[np.int32(tiger.rewards > 0)]
    emissions = tiger.first_emissions, tiger.emissions
    tables = em.Tables(tiger.start, tiger.transitions, *emissions, bins, tiger.rewards)
    return jax.jit(em.compute_expected_counts)(tables, batch)[0]


def test_the_expected_counts_under_the_true_model_reproduce_it():
    tiger, counts = pomdp.tiger(), count_tiger_episodes(np.ones((6, 4000), bool))
    for name in "transitions", "emissions":
        rows = getattr(counts, name)
        np.testing.assert_allclose(rows / rows.sum(-1)[..., None], getattr(tiger, name), atol=0.03)
    np.testing.assert_allclose(counts.rewards / counts.reward_bins.sum(-1), tiger.rewards, atol=0.1)


def test_nothing_is_counted_after_the_end_of_an_episode():
    is_live = np.arange(6)[:, None] <= np.arange(4000) % 6
    counts = count_tiger_episodes(is_live)
    assert counts.transitions.sum() == pytest.approx(is_live[1:].sum(), rel=1e-4)
    assert counts.reward_bins.sum() == pytest.approx(is_live[:-1].sum(), rel=1e-4)
    jax.tree.map(np.testing.assert_array_equal, counts, count_tiger_episodes(is_live, padding=7))
