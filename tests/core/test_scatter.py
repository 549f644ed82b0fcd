import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_bmdp._utils.scatter import gather_rows, scatter_add, scatter_add_sorted

INDEXERS = {
    "slice": lambda first, last: np.s_[first, :, last],
    "rows": lambda first, last: first,
    "two axes": lambda first, last: (first, last),
}


@jax.jit(static_argnums=0)
def add_sorted(name, table, first, last, values):
    return scatter_add_sorted(table, INDEXERS[name](first, last), values)


@pytest.mark.parametrize(
    ("name", "row_count"), [("slice", 1), ("slice", 8), ("rows", 9), ("two axes", 9), ("rows", 0)]
)
@hypothesis.given(st.integers(0, 1000), st.integers(1, 4))
def test_sorted_sums_equal_numpys_and_drop_indices_out_of_range(name, row_count, seed, bound):
    rng = np.random.default_rng(seed)
    first, last = rng.integers(bound, size=(2, row_count))
    table = np.float32(rng.normal(size=(3, 4, 5)))
    values = np.float32(rng.normal(size=table[INDEXERS[name](first % 3, last)].shape))
    actual = np.asarray(add_sorted(name, table.copy(), first, last, values))
    np.add.at(table, INDEXERS[name](first[first < 3], last[first < 3]), values[first < 3])
    np.testing.assert_allclose(actual, table, atol=1e-5)


def test_whole_rows_sort_one_index_each():
    arguments = np.zeros((3, 500), np.float32), np.zeros(7, np.int32), np.ones((7, 500), np.float32)
    equations = jax.make_jaxpr(scatter_add_sorted)(*arguments).eqns
    sorts = [equation for equation in equations if equation.primitive.name == "sort"]
    assert [equation.invars[0].aval.shape for equation in sorts] == [(7,)]


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_gathered_rows_and_their_gradient_are_the_same_on_any_backend(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    table, indices = jnp.arange(12, dtype=jnp.float32).reshape(3, 2, 2), np.array([2, 0, 2])
    np.testing.assert_array_equal(gather_rows(table, indices), table[indices])
    gradient = jax.grad(lambda table: gather_rows(table, indices).sum())(table)
    np.testing.assert_array_equal(gradient[:, 0, 0], [1, 0, 2])


def test_many_values_in_few_cells_round_identically_every_time():
    rng = np.random.default_rng(0)
    cells, values = rng.integers(3, size=100_000), np.float32(rng.normal(size=100_000))
    sums = {tuple(jax.jit(scatter_add)(jnp.zeros(3), cells, values).tolist()) for _ in range(5)}
    assert len(sums) == 1
    np.testing.assert_allclose(sums.pop(), np.bincount(cells, values), atol=0.01)
