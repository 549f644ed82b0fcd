"""The built-in losses, against sums over all codes and all pairs of rows."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from scipy.special import softmax

import jaxrl_bmdp as jb
from jaxrl_bmdp.representation.objectives import compute_label_loss

SEEDS = st.integers(0, 1000)
ROWS, CODES, LABELS = 7, 2, 3


def sample_batch(rng):
    earlier, later = np.float32(rng.dirichlet(np.ones(CODES), (2, ROWS)))
    probabilities = np.float32(rng.dirichlet(np.ones(LABELS)))
    return jb.EncodedBatch(earlier, later, rng.integers(LABELS, size=ROWS), probabilities)


@hypothesis.given(SEEDS)
def test_inverse_kinematics_marginalises_both_codes(seed):
    rng = np.random.default_rng(seed)
    batch, table = sample_batch(rng), np.float32(rng.normal(size=(LABELS, CODES, CODES)))
    head = softmax(table + np.log(batch.label_probabilities)[:, None, None], axis=0)
    rows = zip(batch.earlier, batch.later, batch.labels, strict=True)
    expected = np.mean([-np.log(earlier @ head[label] @ later) for earlier, later, label in rows])
    loss = jax.jit(jb.InverseKinematics().compute_loss)(table, batch)
    assert loss == pytest.approx(expected, rel=1e-3)


@hypothesis.given(SEEDS)
def test_the_label_loss_accepts_logits_for_each_row(seed):
    rng = np.random.default_rng(seed)
    batch, logits = sample_batch(rng), np.float32(rng.normal(size=(LABELS, CODES, ROWS)))
    likelihoods = softmax(logits, axis=0)[batch.labels, :, np.arange(ROWS)]
    expected = -np.log((likelihoods * batch.later).sum(1)).mean()
    loss = jax.jit(compute_label_loss)(logits, batch.later.T, batch.labels)
    assert loss == pytest.approx(expected, rel=1e-3)


@hypothesis.given(SEEDS)
def test_the_contrastive_loss_sums_over_all_negative_pairs(seed):
    rng = np.random.default_rng(seed)
    batch, table = sample_batch(rng), np.float32(rng.normal(size=(LABELS, CODES, CODES)))
    logits = table[batch.labels]
    positive = np.einsum("bz,bzy,by->b", batch.earlier, np.logaddexp(0, -logits), batch.later)
    negative = np.einsum("bz,bzy,cy->bc", batch.earlier, np.logaddexp(0, logits), batch.later)
    loss = jax.jit(jb.Contrastive(conditional=False).compute_loss)(table, batch)
    assert loss == pytest.approx(positive.mean() + negative.mean(), rel=1e-3)


@hypothesis.given(SEEDS)
def test_conditional_negatives_share_the_earlier_code(seed):
    rng = np.random.default_rng(seed)
    earlier, later = rng.integers(CODES, size=(2, ROWS))
    one_hot = np.eye(CODES, dtype=np.float32)
    batch = sample_batch(rng).replace(earlier=one_hot[earlier], later=one_hot[later])
    table = np.float32(rng.normal(size=(LABELS, CODES, CODES)))
    logits = table[batch.labels, earlier][:, later]
    negative = np.logaddexp(0, logits).mean(1, where=earlier == earlier[:, None])
    expected = (np.logaddexp(0, -logits.diagonal()) + negative).mean()
    assert jax.jit(jb.Contrastive().compute_loss)(table, batch) == pytest.approx(expected, rel=1e-3)
