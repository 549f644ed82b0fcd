"""Which codes a codebook deletes, on one step from a start to a sibling, and one to an outcome."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_bmdp.representation.codebook import INACTIVE, Codebook, CodebookConfig, Moments
from jaxrl_bmdp.representation.features import FeatureData
from jaxrl_bmdp.representation.pruning import _compute_imbalance_evidence, find_redundant_codes
from jaxrl_bmdp.representation.refitting import fit_codebook

EPISODES, CAPACITY, ACTIONS = 512, 8, 2
START, COMMON, RARE, WIN, LOSS, OTHER = range(6)


def make_data(features, actions, rewards=0.0, count=None):
    is_observed = np.indices(features.shape[:2])[0] < (count or len(features))
    rewards, is_terminal = rewards + jnp.zeros(actions.shape), np.zeros(actions.shape, bool)
    return FeatureData.create(features, actions, rewards, is_terminal, is_observed, 1)


@jax.jit
def find_deleted(features, actions, labels, earlier_evidence):
    config = CodebookConfig()
    data = make_data(features, actions)
    codebook = Codebook.create(CAPACITY, 2, ACTIONS, CAPACITY)
    moments = Moments.estimate(data, labels, codebook.means, config)
    logits = INACTIVE * (jnp.arange(CAPACITY) != labels[..., None])
    codebook = codebook.replace(evidence=jnp.full(CAPACITY, earlier_evidence))
    return find_redundant_codes(data, codebook, labels, logits, moments, config)[0]


def is_rare_code_deleted(winning_action, explores=True, earlier_evidence=0.0):
    """Action 0 leads to `COMMON` or to `RARE`, which looks like `OTHER`, where no action wins."""
    rng = np.random.default_rng(0)
    first_actions, second_actions = rng.integers(ACTIONS, size=(2, EPISODES))
    middle = np.where(first_actions, OTHER, np.where(rng.random(EPISODES) < 0.2, RARE, COMMON))
    best_actions = np.where(middle == RARE, winning_action, 0)
    second_actions = second_actions if explores else best_actions
    last = np.where((second_actions == best_actions) & (middle != OTHER), WIN, LOSS)
    labels = np.stack([np.full(EPISODES, START), middle, last], axis=1)
    means = np.eye(CAPACITY)
    means[RARE] = means[OTHER] + 0.7 * means[RARE]
    features = means[labels] + 0.1 * rng.normal(size=(*labels.shape, CAPACITY))
    actions = np.stack([first_actions, second_actions], axis=1)
    deleted = find_deleted(jnp.float32(features), actions, labels, earlier_evidence)
    return bool(deleted[RARE])


def test_a_code_with_outcomes_of_its_own_is_kept():
    assert not is_rare_code_deleted(winning_action=1)


@pytest.mark.parametrize("earlier_evidence", [0.0, 100.0])
def test_a_code_that_acts_like_its_sibling_is_deleted_whatever_it_looks_like(earlier_evidence):
    assert is_rare_code_deleted(winning_action=0, earlier_evidence=earlier_evidence)


def test_earlier_evidence_keeps_a_code_that_the_buffer_cannot_compare():
    assert not is_rare_code_deleted(winning_action=1, explores=False, earlier_evidence=100.0)
    assert is_rare_code_deleted(winning_action=1, explores=False)


def test_centred_features_and_their_sums_leave_out_the_unfilled_episodes():
    features = np.float32(np.random.default_rng(0).normal(5, 1, (192, 3, 4)))
    actions = np.zeros((192, 2), np.int32)
    data = make_data(jnp.asarray(features), actions, count=70)
    centred = features[:70] - features[:70].mean((0, 1))
    np.testing.assert_allclose(data.features[:70], centred, atol=1e-4)
    np.testing.assert_allclose(data.layer_sums, centred.sum(0), atol=1e-3)
    np.testing.assert_allclose(data.scatter, np.einsum("ntd,nte->de", centred, centred), atol=1e-2)


def test_a_code_that_absorbs_a_deleted_one_has_the_mean_of_both():
    rng = np.random.default_rng(0)
    actions = rng.integers(ACTIONS, size=(EPISODES, 2), dtype=np.int32)
    siblings = np.where(rng.random(EPISODES) < 0.4, RARE, COMMON)
    middle = np.where(actions[:, 0], OTHER, siblings)
    labels = np.int32([np.full(EPISODES, START), middle, np.where(middle == OTHER, LOSS, WIN)]).T
    means = np.eye(CAPACITY)
    means[RARE] += means[COMMON]
    features = np.float32(means[labels] + 0.1 * rng.normal(size=(*labels.shape, CAPACITY)))

    @jax.jit
    def fit_one_round(features, labels):
        data = make_data(features, actions)
        codebook = Codebook.create(CAPACITY, 2, ACTIONS, CAPACITY)
        codebook = codebook.replace(bias=codebook.bias.at[: OTHER + 1].set(0))
        return fit_codebook(0, data, codebook, labels, CodebookConfig(max_rounds=1))

    codebook, new_labels, _ = fit_one_round(features, labels)
    np.testing.assert_array_equal(new_labels[:, 1], np.where(middle == RARE, COMMON, middle))
    expected = features[middle != OTHER, 1].mean(0) - features[middle == OTHER, 1].mean(0)
    np.testing.assert_allclose(codebook.means[COMMON] - codebook.means[OTHER], expected, atol=1e-3)


def test_states_with_many_successors_are_kept_after_few_visits_of_their_incorrect_actions():
    """One step of a lock with 29 good states, of which 10 are starts. Later episodes are greedy."""
    rng, rows, dead = np.random.default_rng(0), np.arange(1600), 29
    rounds, first = np.divmod(rows, 11)
    first = np.where(first == 10, dead, first)
    actions = np.where((rows < 600) | (first == dead), rounds, first) % 10
    is_correct = actions == first
    labels = np.int32([first, np.where(is_correct, rng.integers(dead, size=rows.size), dead)]).T
    rewards = np.float32(~is_correct & (rng.random(rows.size) < 0.5))
    features = np.float32(np.eye(32)[labels] + 0.1 * rng.normal(size=(*labels.shape, 32)))

    @jax.jit
    def find_deleted_states(features, actions, rewards, labels):
        config, codebook = CodebookConfig(), Codebook.create(32, 1, 10, 32)
        data = make_data(features, actions[:, None], rewards[:, None])
        moments = Moments.estimate(data, labels, codebook.means, config)
        logits = INACTIVE * (jnp.arange(32) != labels[..., None])
        return find_redundant_codes(data, codebook, labels, logits, moments, config)[0]

    assert not find_deleted_states(features, np.int32(actions), rewards, labels)[:10].any()


@pytest.mark.parametrize(("visits", "total"), [((60, 9), 4), ((7, 7), 7), ((5, 40), 1)])
def test_the_evidence_of_imbalance_has_mean_1_if_there_is_none(visits, total):
    counts, share = np.float32([range(total + 1), range(total, -1, -1)]), visits[0] / sum(visits)
    evidence = _compute_imbalance_evidence(counts, jnp.float32(visits)[:, None] + 0 * counts)
    binomial = [math.comb(total, int(n)) * share**n * (1 - share) ** m for n, m in counts.T]
    assert np.dot(binomial, np.exp(evidence)) == pytest.approx(1, abs=1e-4)


def test_an_unseen_outcome_gets_less_likely_with_each_visit():
    labels, actions = np.zeros((64, 2), int), np.int32(np.arange(64) < 3)[:, None]
    data = make_data(jnp.zeros((64, 2, 1)), actions)
    fitted = Codebook.create(1, 1, ACTIONS, 2).fit_transitions(data, labels, 1.0, 3.0)
    np.testing.assert_allclose(np.exp(fitted.log_transitions[0, :, 1]), [62.0**-3, 4.0**-3], 1e-4)
