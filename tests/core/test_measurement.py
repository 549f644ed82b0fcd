import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_bmdp.core.measurement import ReturnStatistics

add_returns = jax.jit(ReturnStatistics.add_returns)


@given(st.integers(0, 2**16), st.sampled_from([0.0, 1e4]))
def test_statistics_of_batches_equal_those_of_the_whole_sample(seed, offset):
    rng, statistics = np.random.default_rng(seed), ReturnStatistics.create()
    returns, masks = np.float32(offset + rng.normal(size=(5, 32))), rng.random((5, 32)) < 0.7
    masks[0] = False
    for batch in zip(returns, masks, strict=True):
        statistics = add_returns(statistics, *batch)
    sample = np.float64(returns[masks])
    expected = [sample.size, sample.mean(), sample.size * sample.var(), sample.min(), sample.max()]
    np.testing.assert_allclose(statistics.moments, expected, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("probability", [0.002, 0.02, 0.05, 0.5, 0.98])
@pytest.mark.parametrize("count", [16, 128])
def test_the_interval_covers_the_mean_of_a_rare_return_in_95_percent_of_samples(probability, count):
    samples = np.float32(np.random.default_rng(0).random((2000, count)) < probability)

    def bound_mean(returns):
        return ReturnStatistics.create().add_returns(returns).bound_mean(1.0)

    lower, upper = jax.jit(jax.vmap(bound_mean))(samples)
    assert np.mean((lower <= probability) & (probability <= upper)) >= 0.95
    assert np.mean(upper - lower) < 5 / count**0.5
