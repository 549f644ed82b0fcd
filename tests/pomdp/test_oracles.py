import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_bmdp import pomdp
from jaxrl_bmdp.pomdp.embed_to_control.oracles import ORACLES

BASIS = pomdp.Gaussians(np.array([[-1.0, 0], [1, 0]]), np.full((2, 2), 0.8))
MIXTURE = np.array([0.5, 0, 0.1, 0, 0, 0.1, 0, 0.3])


@pytest.mark.parametrize("name", ORACLES)
def test_an_oracle_unmixes_overlapping_densities_and_ignores_unfilled_rows(name):
    rng, size = np.random.default_rng(0), 20_000
    symbols = np.stack(np.unravel_index(rng.choice(8, size, p=MIXTURE), (2, 2, 2)), axis=1)
    windows = BASIS.means[symbols] + 0.8 * rng.normal(size=(size, 3, 2))
    windows[size // 2 :] = 1
    weights = (jnp.arange(size) < size // 2) / (size // 2)
    fitted = jax.jit(ORACLES[name])(jax.random.key(0), BASIS, windows, weights)
    assert np.abs(fitted - MIXTURE).sum() < 0.12
