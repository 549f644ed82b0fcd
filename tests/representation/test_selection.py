"""Model selection and its statistical tests, on synthetic data sets."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_bmdp._utils.trees import make_stacked_zeros
from jaxrl_bmdp.block.learner import DEFAULT_TRAINING
from jaxrl_bmdp.representation import moments
from jaxrl_bmdp.representation.datasets import Dataset
from jaxrl_bmdp.representation.decoder import Decoder
from jaxrl_bmdp.representation.evidence import LOG_BAYES_FACTOR_THRESHOLD, compute_log_bayes_factor
from jaxrl_bmdp.representation.networks import MLP
from jaxrl_bmdp.representation.objectives import CheckedObjective, InverseKinematics
from jaxrl_bmdp.representation.selection import select_decoders
from jaxrl_bmdp.representation.thresholds import SelectionThresholds

SEEDS = st.integers(0, 1000)
ROWS = 4000


@jax.jit
def run_selection(views, actions):
    decoder = Decoder.create((MLP(3),), jax.ShapeDtypeStruct((13,), jnp.float32), 3)
    return select_decoders(
        jax.random.key(0),
        CheckedObjective(InverseKinematics()),
        Dataset(views, actions, jnp.full(4, 0.25), 3),
        make_stacked_zeros(decoder, 2),
        training=DEFAULT_TRAINING,
        thresholds=SelectionThresholds(),
        use_proposals=True,
    )


def assert_separates_good_states(states, codes):
    table = np.zeros((3, 3))
    np.add.at(table, (states, codes), 1)
    assert table[0].argmax() != table[1].argmax()
    assert table[:2].max(1).sum() > 0.99 * table[:2].sum()


def sample_lock_layer(distractors, signed):
    """States 0 and 1 stay good if the action equals their index, and state 2 is absorbing.

    The next good state is uniform, so only the earlier observation determines the action.
    """
    rng = np.random.default_rng(0)
    before, actions = rng.integers(3, size=ROWS), rng.integers(4, size=ROWS)
    after = np.where((before < 2) & (actions == before), rng.integers(2, size=ROWS), 2)
    states = np.stack([before, after])
    signs = rng.choice([-1, 1] if signed else [1], (2, ROWS, 1))
    bits = np.stack([rng.integers(2, size=(ROWS, 10)) * distractors] * 2)
    views = np.concatenate([np.eye(3)[states] * signs, bits], axis=-1)
    return np.float32(views + 0.1 * rng.normal(size=views.shape)), np.int32(actions), states


@pytest.mark.parametrize(
    ("distractors", "signed", "trained"), [(0, False, False), (1, False, False), (0, True, True)]
)
def test_finds_the_states_and_trains_only_when_no_affine_map_suffices(distractors, signed, trained):
    views, actions, states = sample_lock_layer(distractors, signed)
    result = run_selection(views, actions)
    assert result.evidence > LOG_BAYES_FACTOR_THRESHOLD
    assert (result.decoders.is_network == trained).all()
    assert_separates_good_states(states[0], result.codes[0])


@pytest.mark.parametrize("signed", [False, True])
def test_the_likelihood_rejects_well_separated_clusters_of_a_distractor(signed):
    """With random signs the states have equal means, so no linear test detects them."""
    views, actions, states = sample_lock_layer(0, signed)
    views[..., -1] += 10 * np.random.default_rng(1).integers(2, size=(2, ROWS))
    result = run_selection(views, actions)
    assert result.has_clusters.all()
    assert result.evidence > LOG_BAYES_FACTOR_THRESHOLD
    assert_separates_good_states(states[0], result.codes[0])


def test_clusters_are_kept_when_no_candidate_explains_the_labels():
    views, actions, states = sample_lock_layer(0, False)
    result = run_selection(views, actions[::-1])
    assert result.evidence < LOG_BAYES_FACTOR_THRESHOLD
    assert_separates_good_states(states[0], result.codes[0])


def test_finds_no_evidence_when_the_labels_are_shuffled():
    views, actions, _ = sample_lock_layer(1, False)
    assert run_selection(views, actions[::-1]).evidence < LOG_BAYES_FACTOR_THRESHOLD


def test_constant_observations_give_finite_decoders():
    result = run_selection(np.ones((2, ROWS, 13), np.float32), sample_lock_layer(0, False)[1])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))
    assert not result.codes.any()


def test_the_bayes_factor_has_mean_one_under_the_null_hypothesis():
    probabilities, sequences = np.float32([0.2, 0.3, 0.5]), np.indices((3,) * 4).reshape(4, -1).T
    counts = np.float32(np.eye(3)[sequences].sum(1))
    factors = np.exp(
        jax.jit(jax.vmap(compute_log_bayes_factor, in_axes=(0, None)))(counts, probabilities)
    )
    assert probabilities[sequences].prod(1) @ factors == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("size", [6, 100])
def test_whitened_points_have_unit_covariance(size):
    rng = np.random.default_rng(0)
    points = np.float32(rng.normal(size=(400, size)) * rng.uniform(0.5, 2, size))
    points[:, 0] += points[:, 1]
    whitened = points @ np.asarray(jax.jit(moments.compute_whitening_matrix)(points))
    np.testing.assert_allclose(whitened.T @ whitened / 400, np.eye(min(size, 64)), atol=0.01)


@hypothesis.given(SEEDS, st.sampled_from([0.0, 1.0]))
def test_the_dependence_test_detects_a_shift_by_label_and_ignores_one_by_context(seed, shift):
    rng = np.random.default_rng(seed)
    contexts, labels = rng.integers(3, size=(2, 600), dtype=np.int32)
    points = np.float32(rng.normal(size=(600, 5)) + 3 * contexts[:, None])
    points[:, 0] += shift * labels
    evidence = jax.jit(moments.compute_dependence_evidence, static_argnums=3)(
        points, contexts, labels, (3, 3)
    )
    assert (evidence > LOG_BAYES_FACTOR_THRESHOLD) == bool(shift)
