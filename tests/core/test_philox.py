import jax
import numpy as np
import pytest

from jaxrl_bmdp._utils.philox import PHILOX_32


@pytest.mark.parametrize("enable_x64", [False, True])
def test_the_numbers_are_those_of_jaxs_own_philox(enable_x64):
    def draw_all(impl):
        def draw(word):
            key = jax.random.wrap_key_data(word, impl=impl)
            key = jax.random.fold_in(jax.random.split(key, (2, 3))[1, 2], 7)
            return [jax.random.bits(key, (2, 5), dtype) for dtype in ("u1", "u4", None)]

        words = np.array([[0], [1], [2**32 - 1]], np.uint32)
        return [*draw(words[2]), *jax.jit(jax.vmap(draw))(words)]

    with jax.enable_x64(enable_x64):
        for actual, expected in zip(draw_all(PHILOX_32), draw_all("philox2x32"), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
