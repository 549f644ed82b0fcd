"""The replay buffer, and how its steps enter the transition counts."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.trees import make_full, set_entry
from jaxrl_bmdp.block.solve.counts import TransitionCounts
from jaxrl_bmdp.core.ring_buffer import RingBuffer
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.features import CHUNK_SIZE
from jaxrl_bmdp.representation.indexing import (
    ABSENT,
    KeyIndex,
    get_buckets,
    hash_array,
    hash_integers,
)

_BUCKETS_PER_STEP = 16


@stored("solve.encoded_episodes")
class EncodedEpisodes(struct.PyTreeNode):
    """N episodes of up to H actions, without their observations.

    Attributes:
        hashes: `[N, H + 1, 2]` the hash of each observation.
        codes: `[N, H + 1]`.
        actions: `[N, H]`.
        rewards: `[N, H]`.
        lengths: `[N]` the number of actions, or -1 in a row without an episode.
        terminated: `[N]` whether the last of those actions terminated the episode.
        is_counted: `[N, H + 1]` whether the start, or the step that arrives in a layer, is in the
            transition counts.
    """

    hashes: Array
    codes: Array
    actions: Array
    rewards: Array
    lengths: Array
    terminated: Array
    is_counted: Array

    @property
    def is_observed(self) -> Array:
        """`[N, H + 1]` whether an observation is part of an episode, and not padding."""
        return jnp.arange(self.codes.shape[1]) <= self.lengths[:, None]

    @property
    def is_terminal(self) -> Array:
        """`[N, H]` whether a step terminated its episode."""
        is_last = jnp.arange(1, self.codes.shape[1]) == self.lengths[:, None]
        return is_last & self.terminated[:, None]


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
        layers, steps = (capacity, horizon + 1), (capacity, horizon)
        episodes = EncodedEpisodes(
            hashes=make_full((*layers, 2), 0, jnp.int32),
            codes=make_full(layers, 0, jnp.int32),
            actions=make_full(steps, 0, jnp.int32),
            rewards=make_full(steps, 0, jnp.float32),
            lengths=make_full((capacity,), -1, jnp.int32),
            terminated=make_full((capacity,), False, bool),
            is_counted=make_full(layers, False, bool),
        )
        observations = make_full((*layers, *spec.shape), 0, spec.dtype)
        return cls(observations, episodes, make_full((), 0, jnp.int32))

    @property
    def capacity(self) -> int:
        return self.episodes.codes.shape[-2]

    def append(self, played: Trajectories, codes: Array | None = None) -> ReplayBuffer:
        """Overwrites the oldest episodes with a batch, of which no step is counted."""
        shape, lengths = played.observations.shape[:2], played.is_played.sum(1, dtype=jnp.int32)
        episodes = EncodedEpisodes(
            hashes=jax.vmap(jax.vmap(hash_array))(played.observations),
            codes=jnp.zeros(shape, jnp.int32) if codes is None else codes,
            actions=played.actions,
            rewards=played.rewards,
            lengths=lengths,
            terminated=played.is_terminal[jnp.arange(shape[0]), lengths - 1],
            is_counted=jnp.zeros(shape, bool),
        )
        tables, rows = (self.observations, self.episodes), self.get_next_rows(shape[0])
        stored = set_entry(tables, rows, (played.observations, episodes))
        return ReplayBuffer(*stored, self.count + shape[0])


@jit(donate_argnames="counts")
def count_episodes(
    index: KeyIndex | None, is_exact: Array, counts: TransitionCounts, episodes: EncodedEpisodes
) -> tuple[KeyIndex | None, TransitionCounts, Array, Array, Array]:
    """Adds the steps that are not yet counted, in chunks. It stops when a table is full.

    Args:
        is_exact: Whether `index` assigns the codes. Otherwise `episodes` has them already.

    Returns:
        The index, the counts, the `codes` and `is_counted` of the episodes, and `[2]` whether the
        codes and the edges had room.
    """

    def count_chunk(carry: tuple) -> tuple:
        index, counts, codes, is_counted, is_pending, _ = carry
        first = is_pending.argmax()

        def write_rows(table: Array, rows: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(table, rows, first, 0)

        chunk = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, first, CHUNK_SIZE // 2),
            episodes.replace(codes=codes, is_counted=is_counted),
        )
        labels, codes_fit = chunk.codes, jnp.bool(True)
        if index is not None:
            index, ids, codes_fit = index.insert(chunk.hashes, chunk.is_observed & is_exact)
            labels = jnp.where(is_exact, ids, labels)
            codes = write_rows(codes, labels)
        mask = chunk.is_observed & ~chunk.is_counted & codes_fit
        steps = (labels, chunk.actions, chunk.rewards, chunk.is_terminal)
        counts, edges_fit = counts.add_steps(*steps, mask)
        is_counted = write_rows(is_counted, chunk.is_counted | (mask & edges_fit))
        is_pending = write_rows(is_pending, jnp.zeros(len(mask), bool))
        return index, counts, codes, is_counted, is_pending, jnp.stack([codes_fit, edges_fit])

    is_pending = (episodes.is_observed & ~episodes.is_counted).any(1)
    carry = (index, counts, episodes.codes, episodes.is_counted, is_pending, jnp.ones(2, bool))
    index, counts, codes, is_counted, _, fits = jax.lax.while_loop(
        lambda carry: carry[5].all() & carry[4].any(), count_chunk, carry
    )
    return index, counts, codes, is_counted, fits


class Repetition(struct.PyTreeNode):
    """How often the observations in a buffer recur.

    Attributes:
        novelty: `[H + 1]` the starts and repeated actions that gave a unique observation.
        repeats: `[H + 1]` the number of starts and repeated actions.
        distinct: `[H + 1]` the distinct observations of each layer.
        first_occurrences: `[H + 1]` each layer's share of the distinct observations of all layers.
        own_starts: `[H + 1]`, of which entry 0 counts the first observations of one episode only.
    """

    novelty: Array
    repeats: Array
    distinct: Array
    first_occurrences: Array
    own_starts: Array


@jit
def measure_repetition(episodes: EncodedEpisodes) -> Repetition:
    """Counts equal hashes among the observations of `episodes`."""
    words, is_observed = episodes.hashes[..., 0], episodes.is_observed
    size = _BUCKETS_PER_STEP * words.size

    def count_equal(keys: Array) -> Array:
        """For each row, the number of observed rows with the same key, up to rare collisions."""
        buckets = get_buckets(keys, size)
        return jnp.zeros(size, jnp.int32).at[buckets].add(is_observed)[buckets]

    causes = jnp.pad(hash_integers(words[:, :-1], episodes.actions), ((0, 0), (1, 0)))
    keys = [words.view(jnp.uint32), causes, hash_integers(words, jnp.arange(words.shape[1]))]
    anywhere, same_cause, in_layer = jax.lax.map(count_equal, jnp.stack(keys))
    own_occurrences = ((words == words[:, :1]) & is_observed).sum(1, keepdims=True)
    columns = [
        (same_cause > 1) & (anywhere == 1),
        same_cause > 1,
        1 / jnp.maximum(in_layer, 1),
        1 / jnp.maximum(anywhere, 1),
        anywhere == own_occurrences,
    ]
    return Repetition(*(jnp.float32(jnp.stack(columns)) * is_observed).sum(1))


@jit
def update_examples(examples: Array, buffer: ReplayBuffer) -> Array:
    """Replaces the `[K, k, ...]` example observations of every code that occurs in `buffer`."""
    episodes, codes = buffer.episodes, buffer.episodes.codes
    rows = jnp.where(episodes.is_counted, jnp.arange(codes.size).reshape(codes.shape), ABSENT)
    slots = jnp.arange(len(codes))[:, None] % examples.shape[1]
    chosen = jnp.full(examples.shape[:2], ABSENT).at[codes, slots].max(rows)
    chosen = jnp.where(chosen == ABSENT, chosen.max(1, keepdims=True), chosen)
    found = jax.lax.collapse(buffer.observations, 0, 2)[chosen]
    return jnp.where(jnp.expand_dims(chosen == ABSENT, range(2, found.ndim)), examples, found)
