"""The index, the counts and the sparse model of `solve`, against dictionaries and dense arrays."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_bmdp.block.solve import estimation
from jaxrl_bmdp.block.solve.counts import TransitionCounts
from jaxrl_bmdp.representation.indexing import KeyIndex, hash_array
from tests.toys import enumerate_policies, forward

HORIZON, CODES, ACTIONS, EPISODES = 3, 2, 2, 40
seeds = st.integers(0, 2**16)
insert_keys = jax.jit(KeyIndex.insert)
add_steps = jax.jit(TransitionCounts.add_steps)


def estimate_model(counts, is_layered):
    weights = np.ones(HORIZON, np.float32)
    return estimation.estimate_model(counts, estimation.pool_layers(counts), is_layered, weights)


@given(seeds)
def test_an_index_numbers_each_distinct_key_once_until_it_is_full(seed):
    rng, index, expected = np.random.default_rng(seed), KeyIndex.create(16), {}
    for keys, mask in zip(rng.integers(-2, 3, (6, 8, 2)), rng.random((6, 8)) < 0.7, strict=True):
        new = [key for key in dict.fromkeys(map(tuple, keys[mask])) if key not in expected]
        index, ids, fits = insert_keys(index, jnp.int32(keys), mask)
        assert fits == (len(expected) + len(new) < 16)
        expected |= {key: len(expected) + rank for rank, key in enumerate(new) if fits}
        assert index.find(jnp.int32(keys)).tolist() == [expected.get(tuple(k), -1) for k in keys]
        np.testing.assert_array_equal(ids[mask], index.find(jnp.int32(keys))[mask])


@given(seeds)
def test_selecting_ids_gives_the_index_of_those_keys_alone(seed):
    rng, empty = np.random.default_rng(seed), KeyIndex.create(32)
    index = empty
    for keys in rng.integers(-2, 3, (2, 8, 2), np.int32):
        index = insert_keys(index, keys, np.ones(8, bool))[0]
    mask = (rng.random(32) < 0.6) & (np.arange(32) < index.size)
    selected, sources = jax.jit(KeyIndex.select)(index, mask)
    order = np.lexsort(index.keys.T[::-1])
    expected = insert_keys(empty, index.keys[order], mask[order])[0]
    jax.tree.map(np.testing.assert_array_equal, selected, expected)
    np.testing.assert_array_equal(index.keys[sources], selected.keys)


def test_hashes_depend_on_every_value_and_its_position():
    grids = np.eye(200, dtype=np.float32)[:, None] + np.eye(200, dtype=np.float32) / 2
    hashes = jax.vmap(hash_array)(grids.reshape(-1, 200))
    assert len(np.unique(hashes, axis=0)) == 200**2
    assert (hash_array(jnp.float32(-0.0)) == hash_array(jnp.float32(0.0))).all()


def count_random_steps(seed, offset=0.0, termination_probability=0.0):
    rng = np.random.default_rng(seed)
    codes = rng.integers(CODES, size=(2, EPISODES, HORIZON + 1), dtype=np.int32)
    actions = rng.integers(ACTIONS, size=(2, EPISODES, HORIZON), dtype=np.int32)
    rewards = np.float32(offset + rng.normal(size=actions.shape))
    counts = TransitionCounts.create(HORIZON, ACTIONS, CODES + 1, 32)
    for batch in zip(codes, actions, rewards, strict=True):
        counts, _ = add_steps(
            counts,
            *batch,
            rng.random(batch[1].shape) < termination_probability,
            np.ones(codes.shape[1:], bool),
        )
    return counts, *(np.concatenate(each) for each in (codes, actions, rewards))


@given(seeds, st.booleans())
def test_the_model_holds_the_frequencies_and_mean_rewards(seed, is_layered):
    counts, codes, actions, rewards = count_random_steps(seed, offset=100.0)
    estimate = estimate_model(counts, np.full(CODES + 1, is_layered))
    model = estimate.model.densify(np.tile(np.arange(CODES), (HORIZON + 1, 1)))
    for layer, code, action in np.ndindex(HORIZON, CODES, ACTIONS):
        rows = (codes[:, :-1] == code) & (actions == action)
        rows &= (np.arange(HORIZON) == layer) | (not is_layered)
        expected = np.bincount(codes[:, 1:][rows], minlength=CODES) / rows.sum()
        np.testing.assert_allclose(model.transitions[layer, code, action], expected, atol=1e-6)
        np.testing.assert_allclose(model.rewards[layer, code, action], rewards[rows].mean(), 1e-5)


@given(seeds, st.sampled_from([-1.0, 1.0]), st.sampled_from([0.0, 0.4]))
def test_sparse_planning_matches_brute_force(seed, offset, termination_probability):
    counts = count_random_steps(seed, offset, termination_probability)[0]
    sparse = estimate_model(counts, np.ones(CODES + 1, bool)).model
    dense = sparse.densify(np.tile(np.arange(CODES), (HORIZON + 1, 1)))
    occupancies, values = zip(
        *(forward(dense, each) for each in enumerate_policies(dense)), strict=True
    )
    planned = np.asarray(sparse.plan_actions())[:, :CODES]
    np.testing.assert_allclose(forward(dense, planned)[1], max(values), atol=1e-5)
    if termination_probability:  # A route may arrive by a terminal step, which `dense` lacks.
        return
    route = np.asarray(sparse.plan_routes(2, jnp.array([1])))[0, :, :CODES]
    np.testing.assert_allclose(forward(dense, route)[0][2, 1], np.max(occupancies, 0)[2, 1], 1e-5)


def test_only_dynamics_that_differ_by_layer_are_evidence_of_that():
    counts, codes, actions, rewards = count_random_steps(0)

    def compute_evidence(counts):
        return estimation.compute_layer_evidence(counts, estimation.pool_layers(counts))

    assert compute_evidence(counts).max() < 3
    mask = np.ones((EPISODES, HORIZON + 1), bool)
    changed = rewards + 20 * ((codes[:, :-1] == 1) & (np.arange(HORIZON) == 2))
    for rows in (slice(EPISODES), slice(EPISODES, None)) * 3:
        counts, _ = add_steps(
            counts, codes[rows], actions[rows], np.float32(changed[rows]), ~mask[:, 1:], mask
        )
    assert compute_evidence(counts)[1] > 10
