import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_bmdp._utils import trees
from jaxrl_bmdp._utils.control_flow import apply_if, call_unbatched, run_while


def double_past_twenty(value):
    return run_while(lambda x: x <= 20, lambda x: 2 * x, value)


def negate_if_odd(value):
    return apply_if(value % 2 == 1, lambda x: -x, value)


@pytest.mark.parametrize(
    ("function", "expected"), [(double_past_twenty, [24, 32, 21]), (negate_if_odd, [-3, 4, -21])]
)
def test_host_jit_and_vmap_agree(function, expected):
    values = [3, 4, 21]
    assert [function(value) for value in values] == expected
    assert [jax.jit(function)(value) for value in values] == expected
    assert jax.vmap(function)(np.array(values)).tolist() == expected


def test_on_the_host_an_unneeded_body_is_never_traced():
    assert apply_if(np.False_, pytest.fail, 1) == 1
    assert run_while(lambda _: np.False_, pytest.fail, 1) == 1


def test_run_while_leaves_the_host_once_its_value_is_traced():
    stepped = jax.jit(lambda step: run_while(lambda x: x < 10, lambda x: x + step, np.int32(0)))
    assert stepped(np.int32(4)) == 12


def test_under_vmap_apply_if_skips_a_body_that_no_seed_needs():
    ran = []

    def body(value):
        jax.debug.callback(lambda: ran.append(True))
        return value + 1

    gated = jax.jit(jax.vmap(lambda needed: apply_if(needed, body, jnp.int32(0))))
    assert gated(np.array([False, False])).tolist() == [0, 0]
    jax.effects_barrier()
    assert not ran
    assert gated(np.array([False, True])).tolist() == [0, 1]


def test_under_vmap_an_unbatched_loop_stops_for_each_element_alone():
    seen = []

    def double(value):
        jax.debug.callback(lambda value: seen.append(int(value)), value)
        return 2 * value

    def run_loop(value):
        return call_unbatched(lambda: run_while(lambda x: x <= 20, double, value))

    assert jax.vmap(run_loop)(np.array([3, 16])).tolist() == [24, 32]
    jax.effects_barrier()
    assert sorted(seen) == [3, 6, 12, 16]


def test_a_skipped_body_is_not_hoisted_out_of_its_loop_under_vmap():
    def maybe_multiply(matrix):
        return apply_if(matrix.sum() < 0, lambda _: jnp.tanh(matrix @ matrix), matrix + 1)

    compiled = jax.jit(jax.vmap(maybe_multiply)).lower(np.ones((4, 8, 8), np.float32)).compile()
    entry = compiled.as_text().partition("\nENTRY")[2]
    assert "while(" in entry
    assert "tanh" not in entry


def test_stacked_trees_return_the_entry_that_was_set():
    entry = {"weights": np.array([1.0, 2.0], np.float32), "count": np.int32(7)}
    stacked = trees.set_entry(trees.make_stacked_zeros(entry, 2, 3), (1, 2), entry)
    assert stacked["count"].tolist() == [[0, 0, 0], [0, 0, 7]]
    assert trees.take(stacked, (1, 2))["weights"].tolist() == [1, 2]
    assert trees.take(stacked, (-1, np.array([-3, 2])))["count"].tolist() == [0, 7]


@pytest.mark.parametrize("index", [2, -3, jnp.int32(2), np.array([0, 2]), (0, 3), np.s_[:, 3]])
def test_take_refuses_an_index_out_of_range(index):
    with pytest.raises(IndexError, match="is out of range for"):
        trees.take({"count": np.zeros((2, 3))}, index)
