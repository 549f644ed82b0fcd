"""Clustering, against known partitions."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_bmdp.representation.clustering import find_clusters

SEEDS = st.integers(0, 149)
ROWS, SIZE = 120, 100
jit_find_clusters = jax.jit(find_clusters, static_argnums=2)


def is_same_partition(first, second):
    first, second = np.asarray(first), np.asarray(second)
    return np.array_equal(first == first[:, None], second == second[:, None])


def sample_points(rng, labels, noise=0.1):
    return (np.eye(SIZE)[labels] + noise * rng.normal(size=(len(labels), SIZE))).astype("f4")


@given(SEEDS, st.integers(1, 5), st.sampled_from([0.0, 0.1]), st.sampled_from([0.0, 1e3]))
def test_clustering_finds_the_states_even_if_rare(seed, states, noise, shift):
    rng = np.random.default_rng(seed)
    labels = np.r_[np.repeat(np.arange(1, states), 3), np.zeros(ROWS, int)][:ROWS]
    points, weights = sample_points(rng, labels, noise) + shift, np.arange(ROWS) < 100
    points[100:] = 77.0  # Padding must not count.
    clusters = jit_find_clusters(points, weights, 8)
    assert clusters.num_clusters == states
    assert is_same_partition(jax.vmap(clusters.classifier)(points[:100]).argmax(-1), labels[:100])
