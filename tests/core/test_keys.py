import jax
import numpy as np
from scipy import stats

from jaxrl_bmdp._utils.random import derive_keys, make_instance_key, make_philox_key


def test_neighbouring_seeds_and_streams_give_unrelated_draws():
    def draw(seed, stream):
        return jax.random.uniform(make_philox_key(jax.random.key(seed), stream), (2,))

    draws = np.array(jax.vmap(jax.vmap(draw, (None, 0)), (0, None))(np.r_[:200], np.r_[:200]))
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 1e-3
    for axis in range(3):
        shifted = np.roll(draws, 1, axis)
        assert abs(np.corrcoef(draws.ravel(), shifted.ravel())[0, 1]) < 0.02


def test_derived_keys_suit_every_sampler():
    keys = derive_keys(jax.random.key(0, impl="rbg"), 3, (4000,))
    assert abs(jax.vmap(lambda key: jax.random.poisson(key, 3.0))(keys).mean() - 3) < 0.1


def test_a_million_keys_stay_distinct():
    @jax.vmap
    def derive(key):
        (child,) = jax.random.split(make_philox_key(key), 1)
        return jax.random.key_data(derive_keys(key, 0)), jax.random.key_data(child)

    # With 32 bits, about 116 pairs would collide.
    for words in jax.jit(derive)(jax.random.split(jax.random.key(0), 10**6)):
        assert np.unique(np.asarray(words).view(np.uint64)).size == 10**6


def test_instance_keys_give_the_released_draws():
    key = make_instance_key(jax.random.wrap_key_data(np.array([123456789, 987654321], np.uint32)))
    assert jax.random.randint(key, (6,), 0, 10, np.int32).tolist() == [2, 9, 6, 1, 4, 2]
