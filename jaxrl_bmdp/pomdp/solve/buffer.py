"""A ring buffer of whole episodes, which is read in chunks of a fixed size."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.control_flow import get_namespace, to_host
from jaxrl_bmdp._utils.trees import set_entry, take
from jaxrl_bmdp.core.ring_buffer import RingBuffer
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.em import SymbolBatch
from jaxrl_bmdp.pomdp.measurement import RewardScale
from jaxrl_bmdp.pomdp.termination import get_live_mask, merge_end_flags

BATCH_SIZE = 32
CHUNK_SIZE = 2 * BATCH_SIZE
MAX_TEST_EPISODES = 2048
_FOLD_COUNT = 5


@stored("pomdp.solve.buffer")
class Buffer(RingBuffer, struct.PyTreeNode):
    """The latest C episodes.

    Attributes:
        episodes: The episodes. Their `terminated` marks truncation before the horizon too.
        symbols: `[C, H + 1]` the symbol of each observation.
        reward_bins: `[C, H]` the bin of each reward.
    """

    episodes: Trajectories
    symbols: Array
    reward_bins: Array
    count: Array

    @classmethod
    def create(
        cls, spec: jax.ShapeDtypeStruct, horizon: int, capacity: int, can_end: bool
    ) -> Buffer:
        """An empty buffer for observations like `spec`."""
        symbols = jnp.zeros((capacity, horizon + 1), jnp.int32)
        observations, actions = jnp.zeros(symbols.shape + spec.shape, spec.dtype), symbols[:, 1:]
        terminated = jnp.bool(actions) if can_end else None
        episodes = Trajectories(observations, actions, jnp.float32(actions), terminated)
        return cls(episodes, symbols, actions, jnp.int32(0))

    @property
    def capacity(self) -> int:
        return len(self.symbols)

    @property
    def can_end(self) -> bool:
        """Whether episodes can end before the horizon."""
        return self.episodes.terminated is not None

    @property
    def ages(self) -> Array:
        """`[C]` the number of episodes that were appended after each row's."""
        return (self.count - 1 - jnp.arange(self.capacity)) % self.capacity

    def append(self, episodes: Trajectories, symbols: Array) -> Buffer:
        """Writes `episodes` and their `symbols`, but not their reward bins."""
        count, episodes = len(episodes.actions), merge_end_flags(episodes, self.episodes)
        rows = self.get_next_rows(count)
        episodes, symbols = set_entry((self.episodes, self.symbols), rows, (episodes, symbols))
        return self.replace(episodes=episodes, symbols=symbols, count=self.count + count)

    def select_all(self, scale: RewardScale) -> FoldSelection:
        """Every episode in the buffer."""
        size = get_namespace(self.count).minimum(to_host(self.count), self.capacity)
        return FoldSelection(self, scale, size, np.int32(0), np.int32(_FOLD_COUNT))


class FoldSelection(struct.PyTreeNode):
    """The `size` episodes in `fold_count` folds from `first_fold`. Row i is in fold i mod 5."""

    buffer: Buffer
    scale: RewardScale
    size: Array
    first_fold: Array | np.integer
    fold_count: Array | np.integer

    @property
    def chunk_count(self) -> Array:
        return get_namespace(self.size).maximum(-(-self.size // CHUNK_SIZE), 1)

    def split_folds(self) -> tuple[FoldSelection, FoldSelection]:
        """Splits all episodes into those for training, and every fifth, which is held out."""
        held_out_size, last_fold = self.size // _FOLD_COUNT, np.int32(_FOLD_COUNT - 1)
        training = self.replace(size=self.size - held_out_size, fold_count=last_fold)
        held_out = self.replace(size=held_out_size, first_fold=last_fold, fold_count=np.int32(1))
        return training, held_out

    def get_chunk(self, index: Array) -> SymbolBatch:
        """Chunk `index` modulo `chunk_count`. Chunks are strided, so each spans the dataset."""
        # The operands are not negative, so `lax.rem` needs none of the sign corrections of `%`.
        positions = jnp.arange(CHUNK_SIZE, dtype=jnp.int32)
        offsets = jax.lax.rem(index, self.chunk_count) + self.chunk_count * positions
        wrapped = jax.lax.rem(offsets, jnp.maximum(self.size, 1))
        cycles, folds = jax.lax.div(wrapped, self.fold_count), jax.lax.rem(wrapped, self.fold_count)
        columns = self.buffer.episodes.replace(observations=self.buffer.symbols)
        rows = cycles * _FOLD_COUNT + self.first_fold + folds
        episodes, bins = take((columns, self.buffer.reward_bins), rows)
        rewards = jnp.maximum(episodes.rewards, self.scale.floor)
        is_live = get_live_mask(episodes).T & (offsets < self.size)
        return SymbolBatch(episodes.observations.T, episodes.actions.T, rewards.T, bins.T, is_live)
