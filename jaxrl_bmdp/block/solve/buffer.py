"""The replay buffer, and how its steps enter the transition counts."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.trees import set_entry, take
from jaxrl_bmdp.block.solve.counts import TransitionCounts
from jaxrl_bmdp.core.ring_buffer import RingBuffer
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.encoder import Encoder
from jaxrl_bmdp.representation.features import CHUNK_SIZE
from jaxrl_bmdp.representation.indexing import get_buckets, hash_array, hash_integers

_BUCKETS_PER_STEP = 16


@stored("solve.encoded_episodes")
class EncodedEpisodes(struct.PyTreeNode):
    """B episodes of H actions, without their observations.

    Attributes:
        hashes: `[B, H + 1, 2]` the hash of each observation.
        codes: `[B, H + 1]`.
        actions: `[B, H]`.
        rewards: `[B, H]`.
        is_pending: `[B, H + 1]` whether the start, or the step that arrives in a layer, is not yet
            in the counts.
    """

    hashes: Array
    codes: Array
    actions: Array
    rewards: Array
    is_pending: Array

    @classmethod
    def create(cls, trajectories: Trajectories, codes: Array) -> EncodedEpisodes:
        """Episodes of which no step is counted."""
        hashes = jax.vmap(jax.vmap(hash_array))(trajectories.observations)
        pending = jnp.ones(codes.shape, bool)
        return cls(hashes, codes, trajectories.actions, trajectories.rewards, pending)


@stored("solve.replay_buffer")
class ReplayBuffer(RingBuffer, struct.PyTreeNode):
    """The latest N episodes.

    Attributes:
        observations: `[N, H + 1, ...]`.
    """

    observations: Array
    episodes: EncodedEpisodes
    count: Array

    @classmethod
    def create(cls, spec: jax.ShapeDtypeStruct, horizon: int, capacity: int) -> ReplayBuffer:
        """An empty buffer for observations like `spec`."""
        codes = jnp.zeros((capacity, horizon + 1), jnp.int32)
        hashes = jnp.zeros((*codes.shape, 2), jnp.int32)
        episodes = EncodedEpisodes(
            hashes, codes, codes[:, 1:], jnp.float32(codes[:, 1:]), codes > 0
        )
        return cls(
            jnp.zeros((*codes.shape, *spec.shape), spec.dtype), episodes, jnp.zeros((), jnp.int32)
        )

    @property
    def capacity(self) -> int:
        return self.episodes.codes.shape[-2]

    def append(self, observations: Array, episodes: EncodedEpisodes) -> ReplayBuffer:
        """Overwrites the oldest episodes with a batch."""
        rows = self.get_next_rows(len(observations))
        stored = set_entry((self.observations, self.episodes), rows, (observations, episodes))
        return ReplayBuffer(*stored, self.count + len(observations))


def count_episodes(
    encoder: Encoder, counts: TransitionCounts, episodes: EncodedEpisodes
) -> tuple[Encoder, TransitionCounts, EncodedEpisodes, Array]:
    """Counts the pending steps of a batch. They stay pending if a table is full.

    Returns:
        The updated arguments, and `[2]` whether the codes and the edges had room.
    """
    pending = episodes.is_pending
    index, ids, codes_fit = encoder.index.insert(episodes.hashes, pending & encoder.is_exact)
    codes = jnp.where(encoder.is_exact, ids, episodes.codes)
    counts, edges_fit = counts.add_steps(
        codes, episodes.actions, episodes.rewards, pending & codes_fit
    )
    episodes = episodes.replace(codes=codes, is_pending=pending & ~(codes_fit & edges_fit))
    return encoder.replace(index=index), counts, episodes, jnp.stack([codes_fit, edges_fit])


@jit
def count_pending(
    encoder: Encoder, counts: TransitionCounts, episodes: EncodedEpisodes
) -> tuple[Encoder, TransitionCounts, EncodedEpisodes, Array]:
    """Like `count_episodes`, for a whole buffer. It stops when a table is full."""

    def count_chunk(carry: tuple) -> tuple:
        encoder, counts, episodes, _ = carry
        first = episodes.is_pending.any(1).argmax() // CHUNK_SIZE * CHUNK_SIZE
        rows = first + jnp.arange(CHUNK_SIZE)
        encoder, counts, chunk, fits = count_episodes(encoder, counts, take(episodes, rows))
        return encoder, counts, set_entry(episodes, rows, chunk), fits

    first = (encoder, counts, episodes, jnp.ones(2, bool))
    return jax.lax.while_loop(lambda c: c[3].all() & c[2].is_pending.any(), count_chunk, first)


class Repetition(struct.PyTreeNode):
    """How often the observations in a buffer recur.

    Attributes:
        novelty: The fraction of starts and of repeated actions that gave a unique observation.
        start_novelty: The fraction of first observations that occur in no other episode.
        most_distinct: The most distinct observations in one layer.
    """

    novelty: Array
    start_novelty: Array
    most_distinct: Array


def measure_repetition(buffer: ReplayBuffer) -> Repetition:
    """Counts equal hashes in the filled part of `buffer`."""
    episodes, words = buffer.episodes, buffer.episodes.hashes[..., 0]
    is_filled, size = (
        jnp.broadcast_to(buffer.is_filled, words.shape),
        _BUCKETS_PER_STEP * words.size,
    )

    def count_equal(keys: Array) -> Array:
        """For each row, the number of filled rows with the same key, up to rare collisions."""
        buckets = get_buckets(keys, size)
        return jnp.zeros(size, jnp.int32).at[buckets].add(is_filled)[buckets]

    causes = jnp.pad(hash_integers(words[:, :-1], episodes.actions), ((0, 0), (1, 0)))
    keys = [words.view(jnp.uint32), causes, hash_integers(words, jnp.arange(words.shape[1]))]
    anywhere, same_cause, in_layer = jax.lax.map(count_equal, jnp.stack(keys))
    is_repeat = is_filled & (same_cause > 1)
    is_own_start = is_filled[:, 0] & (anywhere[:, 0] == (words == words[:, :1]).sum(1))
    return Repetition(
        novelty=(is_repeat & (anywhere == 1)).sum() / jnp.maximum(is_repeat.sum(), 1),
        start_novelty=is_own_start.sum() / buffer.size,
        most_distinct=(is_filled / jnp.maximum(in_layer, 1)).sum(0).max(),
    )
