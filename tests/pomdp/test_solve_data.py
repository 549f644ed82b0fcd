"""The buffer and the encoders of `pomdp.solve`."""

import jax
import numpy as np

import jaxrl_bmdp as jb
from jaxrl_bmdp import pomdp
from jaxrl_bmdp.pomdp.measurement import RewardScale
from jaxrl_bmdp.pomdp.solve.buffer import Buffer
from jaxrl_bmdp.pomdp.solve.encoding import SymbolEncoder, assign_reward_bins, encode_observations
from jaxrl_bmdp.pomdp.termination import merge_end_flags

KEY = jax.random.key(0)


def make_buffer(observations, rewards, count):
    symbols = np.zeros(observations.shape[:2], np.int32)
    episodes = jb.Trajectories(observations, symbols[:, 1:], np.float32(rewards))
    return Buffer(episodes, symbols, symbols[:, 1:], np.int32(count))


def test_the_folds_partition_the_filled_rows():
    def count_rows(data):
        chunks = jax.jit(jax.vmap(data.get_chunk))(1 + np.arange(data.chunk_count, dtype=np.int32))
        return np.bincount(np.int32(chunks.rewards[:, 0][chunks.is_live[:, 0]]), minlength=200)

    rows = np.arange(200)
    buffer = make_buffer(np.zeros((200, 2)), rows[:, None], 173)
    training, held_out = map(count_rows, buffer.select_all(RewardScale(0, 1, 0, 0)).split_folds())
    np.testing.assert_array_equal(training + held_out, rows < 173)
    np.testing.assert_array_equal(held_out, (rows < 173) & (rows % 5 == 4))


def test_distinct_rewards_get_distinct_bins_at_any_scale():
    rewards = np.array([0, 0, 0.01, -1000, 0, 0.01, 5])[:, None]
    bins = jax.jit(assign_reward_bins)(make_buffer(np.zeros((7, 2)), rewards, 6), -np.inf, 3)
    np.testing.assert_array_equal(bins[:6] == bins[:6].T, rewards[:6] == rewards[:6].T)


def test_truncation_ends_an_episode_only_before_the_horizon():
    zeros, terminated = np.zeros((3, 3)), np.array([[0, 1, 0], [0, 0, 0], [0, 0, 0]], bool)
    episodes = jb.Trajectories(zeros, zeros, zeros, terminated, lengths=np.array([2, 1, 3]))
    merged = jax.jit(merge_end_flags)(episodes, episodes)
    np.testing.assert_array_equal(merged.terminated, [[0, 1, 1], [1, 1, 1], [0, 0, 0]])


def test_images_are_matched_exactly_and_clustered_once_they_are_too_many():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=(100, 2))
    images = np.uint8(rng.integers(200, size=(3, 4, 4)))[labels]

    @jax.jit
    def encode_images(buffer):
        encoder = SymbolEncoder.create(jax.ShapeDtypeStruct((4, 4), np.uint8), 4)
        encoder = encoder.update(KEY, buffer)
        return encoder.is_exact, encode_observations(encoder, buffer.episodes.observations)

    for noise in (0, 20):
        noisy = images + np.uint8(rng.integers(noise + 1, size=images.shape))
        is_exact, symbols = encode_images(make_buffer(noisy, np.zeros((100, 1)), 100))
        assert is_exact == (noise == 0)
        assert all(len(set(labels[symbols == symbol])) <= 1 for symbol in range(4))


def test_a_run_on_real_observations_traces_to_a_policy_with_an_encoder():
    solution = jax.eval_shape(lambda key: pomdp.solve(key, pomdp.beacons(), episodes=128), KEY)
    assert solution.policy.encoder.classifier.weights.shape == (2, 32)
    assert solution.model.num_observations == 32
