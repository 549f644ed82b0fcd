import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_bmdp.block import estimators


@hypothesis.given(st.integers(0, 1000))
@hypothesis.example(184)
def test_arrival_probabilities_converge_to_the_true_ones(seed):
    """The shrinkage error is up to 10 / (visits * pooled probability), so visits must be many."""
    rng = np.random.default_rng(seed)
    expected = rng.dirichlet(np.ones(3), (3, 3, 2))
    counts = np.float32(expected * rng.integers(10**10, 10**11, (3, 3, 2, 1)))
    estimate = jax.jit(estimators.estimate_arrival_probabilities)(counts)
    np.testing.assert_allclose(estimate, expected, atol=1e-5)


def test_unused_targets_repeat_the_rarest_codes():
    surprisal = estimators.compute_surprisal(jnp.array([0, 0, 0, 3, 3, 2]), 6)
    assert estimators.assign_targets(surprisal).tolist() == [0, 2, 2, 3, 3, 0]
