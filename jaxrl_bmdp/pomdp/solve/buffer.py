"""A ring buffer of whole episodes, which is read in chunks of a fixed size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.trees import make_stacked_zeros, set_entry, take
from jaxrl_bmdp.core.ring_buffer import RingBuffer
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.em import SymbolBatch

CHUNK_SIZE = 64
_FOLD_COUNT = 5


@stored("pomdp.solve.buffer")
class Buffer(RingBuffer, struct.PyTreeNode):
    """The latest C episodes.

    Attributes:
        episodes: The episodes, as the environment gave them.
        symbols: `[C, H + 1]` the symbol of each observation.
        reward_bins: `[C, H]` the bin of each reward.
    """

    episodes: Trajectories
    symbols: Array
    reward_bins: Array
    count: Array

    @classmethod
    def create(cls, spec: jax.ShapeDtypeStruct, horizon: int, capacity: int) -> Buffer:
        """An empty buffer for observations like `spec`."""
        symbols = jnp.zeros((capacity, horizon + 1), jnp.int32)
        observations, actions = jnp.zeros(symbols.shape + spec.shape, spec.dtype), symbols[:, 1:]
        episodes = Trajectories(observations, actions, jnp.float32(actions))
        return cls(episodes, symbols, actions, jnp.int32(0))

    @property
    def capacity(self) -> int:
        return len(self.symbols)

    @property
    def reward_range(self) -> Array:
        """The range of the rewards, or 1 while they are all equal."""
        rewards = jnp.where(self.is_filled, self.episodes.rewards, self.episodes.rewards[0, 0])
        return jnp.where(jnp.ptp(rewards) > 0, jnp.ptp(rewards), 1)

    def append(self, episodes: Trajectories, symbols: Array) -> Buffer:
        """Writes `episodes` and their `symbols`, but not their reward bins."""
        count = len(episodes.actions)
        rows = self.get_next_rows(count)
        episodes, symbols = set_entry((self.episodes, self.symbols), rows, (episodes, symbols))
        return self.replace(episodes=episodes, symbols=symbols, count=self.count + count)

    def select_all(self) -> FoldSelection:
        """Every episode in the buffer."""
        return FoldSelection(self, self.size, jnp.int32(0), jnp.int32(_FOLD_COUNT))

    def split_folds(self) -> tuple[FoldSelection, FoldSelection]:
        """The training episodes, and every fifth episode, which is held out."""
        held_out_count, training_folds = self.size // _FOLD_COUNT, jnp.int32(_FOLD_COUNT - 1)
        training = FoldSelection(self, self.size - held_out_count, jnp.int32(0), training_folds)
        return training, FoldSelection(self, held_out_count, training_folds, jnp.int32(1))


class FoldSelection(struct.PyTreeNode):
    """The `size` episodes in `fold_count` folds from `first_fold`. Row i is in fold i mod 5."""

    buffer: Buffer
    size: Array
    first_fold: Array
    fold_count: Array

    @property
    def chunk_count(self) -> Array:
        return jnp.maximum(-(-self.size // CHUNK_SIZE), 1)

    def get_chunk(self, index: ArrayLike) -> SymbolBatch:
        """Chunk `index` modulo `chunk_count`. Chunks are strided, so each spans the dataset."""
        offsets = jnp.mod(index, self.chunk_count) + self.chunk_count * jnp.arange(CHUNK_SIZE)
        buffer, episodes = self.buffer, self.buffer.episodes
        columns = buffer.symbols, episodes.actions, episodes.rewards, buffer.reward_bins
        cycles, folds = jnp.divmod(offsets % jnp.maximum(self.size, 1), self.fold_count)
        columns = take(columns, cycles * _FOLD_COUNT + self.first_fold + folds)
        symbols, actions, rewards, bins = (each.T for each in columns)
        return SymbolBatch(symbols, actions, rewards, bins, jnp.float32(offsets < self.size))

    def sum_chunks[T](
        self, function: Callable[[SymbolBatch], T], first_index: ArrayLike, max_count: ArrayLike
    ) -> T:
        """Sums `function` over at most `max_count` distinct chunks, from `first_index`."""

        def add_chunk(offset: Array, total: T) -> T:
            return jax.tree.map(jnp.add, total, function(self.get_chunk(first_index + offset)))

        zeros = make_stacked_zeros(jax.eval_shape(function, self.get_chunk(self.size)))
        return jax.lax.fori_loop(0, jnp.minimum(max_count, self.chunk_count), add_chunk, zeros)
