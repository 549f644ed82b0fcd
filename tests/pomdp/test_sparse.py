import jax
import numpy as np
import pytest
import scipy.sparse

import jaxrl_bmdp as jb
from jaxrl_bmdp import pomdp
from tests.pomdp import brute_force
from tests.toys import assert_same

KEY = jax.random.key(0)
DENSE = brute_force.make_ring_model(0, positions=5, discount=0.9).replace(horizon=4)
SPARSE = brute_force.make_sparse_copy(DENSE)


def test_a_sparse_model_simulates_and_filters_like_a_dense_one():
    dense, sparse = (jb.rollout(KEY, each, jb.Uniform(2), episodes=50) for each in (DENSE, SPARSE))
    assert_same(dense, sparse)
    history = dense.observations[0], dense.actions[0]
    np.testing.assert_allclose(SPARSE.filter(*history)[0], DENSE.filter(*history)[0], atol=1e-6)
    np.testing.assert_allclose(SPARSE.transition(0), DENSE.transitions[0], atol=1e-6)


def test_a_sparse_model_is_planned_and_valued_like_a_dense_one():
    optimum = brute_force.compute_stationary_value(DENSE, 4)
    exact, approximate = pomdp.plan(SPARSE), pomdp.plan(SPARSE, max_beliefs=0, points=48)
    assert exact.value == pytest.approx(optimum, abs=1e-9)
    assert approximate.value == pytest.approx(optimum, abs=1e-4)
    assert pomdp.value(SPARSE, exact.policy) == pytest.approx(optimum, abs=1e-4)


def test_a_file_with_ten_billion_dense_entries_is_read_and_planned(tmp_path):
    path, size = tmp_path / "chain.pomdp", 50_000
    chain = "".join(
        f"T: 1 : {state} : {state} 0 T: 1 : {state} : {state + 1} 1\n" for state in range(3)
    )
    path.write_text(
        f"discount: 0.5 states: {size} actions: 4 observations: 2 start: 0\n"
        f"T: * identity O: * : * : 0 1 {chain} R: 2 : * : 3 : * 1"
    )
    model = pomdp.read(path)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(model)) < 200 * size
    result = pomdp.plan(model)
    assert [result.value, result.upper_bound] == pytest.approx([0.25, 0.25], rel=1e-3)
    assert pomdp.plan(model.replace(horizon=4)).value == 0.125


def test_a_large_mdp_has_sparse_emissions(tmp_path):
    path = tmp_path / "mdp.pomdp"
    path.write_text("discount: 0.5 states: 3000 actions: 2 start: 7 T: * identity R: 1 : 7 : * 3")
    model = pomdp.read(path, horizon=2)
    policy = pomdp.plan(model.replace(horizon=None)).policy
    assert isinstance(model.first_emissions, pomdp.SparseMatrices)
    assert jb.evaluate(KEY, model, policy, episodes=2).mean_return == 4.5
    jb.save(tmp_path / "model.jb", model)
    pomdp.write(path, jb.load(tmp_path / "model.jb"))
    assert_same(pomdp.read(path, horizon=2).transitions, model.transitions)


def test_sparse_arrays_are_checked():
    transitions = scipy.sparse.coo_array(0.9 * np.eye(2)[None])
    with pytest.raises(ValueError, match="transitions must hold probabilities"):
        pomdp.make_model(
            start=[1, 0], transitions=transitions, emissions=np.eye(2), rewards=[[0, 1]], horizon=1
        )
