"""The collected episodes, as the model classes read them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.trees import make_stacked_zeros, take
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.pomdp.probability import TINY
from jaxrl_bmdp.pomdp.termination import get_live_mask, shift_ending_bins

REWARD_BIN_COUNT = 8
BATCH_SIZE = 512


class Dataset(struct.PyTreeNode):
    """The first `size` episodes of a buffer.

    Attributes:
        min_rewards, max_rewards: `[A]` the range of each action's rewards.
        has_reward_evidence: Whether rewards are evidence about the state. They are not if they
            are computed from the observations.
    """

    episodes: Trajectories
    size: Array
    min_rewards: Array
    max_rewards: Array
    has_reward_evidence: bool = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls, episodes: Trajectories, size: Array, num_actions: int, has_reward_evidence: bool
    ) -> Dataset:
        """Computes the range of the rewards."""
        is_filled = (jnp.arange(len(episodes.actions)) < size)[:, None]

        def compute_range(action: Array) -> tuple[Array, Array]:
            mask, rewards = is_filled & (episodes.actions == action), episodes.rewards.astype(float)
            lowest = rewards.min(where=mask, initial=jnp.inf)
            return lowest, rewards.max(where=mask, initial=-jnp.inf)

        lowest, highest = jax.lax.map(compute_range, jnp.arange(num_actions))
        return cls(episodes, size, lowest, highest, has_reward_evidence)

    @property
    def reward_span(self) -> Array:
        """The range of all rewards, or 1 if they are all equal."""
        span = self.max_rewards.max() - self.min_rewards.min()
        return jnp.where(span > 0, span, 1)

    @property
    def batch_count(self) -> Array:
        return -(-self.size // BATCH_SIZE)

    def compute_reward_bins(self, batch: Trajectories) -> Array:
        """The bin of each reward within the range of its action, shifted if the episode ends."""
        low, high = self.min_rewards[batch.actions], self.max_rewards[batch.actions]
        bins = jnp.rint((batch.rewards - low) / (high - low + TINY) * (REWARD_BIN_COUNT - 1))
        bins = jnp.clip(bins, 0, REWARD_BIN_COUNT - 1).astype(int) * self.has_reward_evidence
        return shift_ending_bins(bins, batch, REWARD_BIN_COUNT)

    def sum_batches[T](
        self, function: Callable[[Trajectories, Array], T], batch_count: ArrayLike
    ) -> T:
        """Sums `function(batch, is_live)` over disjoint batches, with the mask of `SymbolBatch`.

        Every batch is spread over the whole dataset, so the first few are a representative sample.
        """
        positions = jnp.arange(BATCH_SIZE)

        def apply_to_batch(index: ArrayLike) -> T:
            rows = (index + positions) % self.batch_count + self.batch_count * positions
            batch = take(self.episodes, rows % self.size)
            return function(batch, get_live_mask(batch).T & (rows < self.size))

        def add_batch(index: Array, total: T) -> T:
            return jax.tree.map(jnp.add, total, apply_to_batch(index))

        zeros = make_stacked_zeros(jax.eval_shape(apply_to_batch, 0))
        return jax.lax.fori_loop(0, batch_count, add_batch, zeros)
