"""Transition counts over codes."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp._utils.trees import make_full
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.indexing import KeyIndex


@stored("solve.transition_counts")
class TransitionCounts(struct.PyTreeNode):
    """The sufficient statistics of all episodes.

    Attributes:
        edges: The observed `(code * A + action, next code)`, of which there is room for E. A step
            that terminates its episode has the bitwise complement of the next code.
        starts: `[K]` how many episodes began in each code.
        counts: `[H, E]` how often each edge was taken in each layer.
        reward_means: `[H, E]`.
        reward_scatter: `[H, E]` the sum of the squared deviations from `reward_means`.
    """

    edges: KeyIndex
    starts: Array
    counts: Array
    reward_means: Array
    reward_scatter: Array
    num_actions: int = struct.field(pytree_node=False)

    @classmethod
    def create(cls, horizon: int, num_actions: int, codes: int, edges: int) -> TransitionCounts:
        """Empty counts, with room for the given numbers of `codes` and `edges`."""
        zeros = [make_full((horizon, edges), 0, jnp.float32) for _ in range(3)]
        starts = make_full((codes,), 0, jnp.float32)
        return cls(KeyIndex.create(edges), starts, zeros[0], zeros[1], zeros[2], num_actions)

    def add_steps(
        self, codes: Array, actions: Array, rewards: Array, is_terminal: Array, mask: Array
    ) -> tuple[TransitionCounts, Array]:
        """Counts the steps of `[B, H + 1]` codes that `mask` selects, if their edges fit.

        Args:
            mask: `[B, H + 1]`. Column 0 selects the start, and column t + 1 the step of layer t.

        Returns:
            The counts, which are unchanged if the edges do not fit, and whether they fit.
        """
        successors = jnp.where(is_terminal, ~codes[:, 1:], codes[:, 1:])
        keys = jnp.stack([codes[:, :-1] * self.num_actions + actions, successors], axis=-1)
        edges, ids, fits = self.edges.insert(keys, mask[:, 1:])
        mask = jnp.float32(mask & fits)
        cells, weights = (jnp.arange(actions.shape[1]), ids), mask[:, 1:]
        # Welford's update from an observed reward is accurate whatever the offset of the rewards.
        counts = self.counts.at[cells].add(weights)
        is_first = (self.counts[cells] == 0) & (weights > 0)
        firsts = (cells[0], jnp.where(is_first, cells[1], edges.capacity))
        means = (
            self.reward_means.at[firsts]
            .set(-jnp.inf, mode="drop")
            .at[firsts]
            .max(rewards, mode="drop")
        )
        deviations = weights * (rewards - means[cells])
        means = scatter_add(means, cells, deviations / jnp.maximum(counts[cells], 1))
        scatter = scatter_add(self.reward_scatter, cells, deviations * (rewards - means[cells]))
        starts = self.starts.at[codes[:, 0]].add(mask[:, 0])
        return TransitionCounts(edges, starts, counts, means, scatter, self.num_actions), fits

    def remove_pairs(self, removed: Array) -> TransitionCounts:
        """Deletes the edges of the `[K * A]` pairs that are `removed`."""
        kept = self.counts.any(0) & ~removed[self.edges.keys[:, 0]]
        edges, sources = self.edges.select(kept)
        tables = (self.counts, self.reward_means, self.reward_scatter)
        counts, means, scatter = (table[:, sources] for table in tables)
        return TransitionCounts(edges, self.starts, counts, means, scatter, self.num_actions)

    @property
    def successors(self) -> Array:
        """`[E]` the code at which each edge arrives."""
        return jnp.maximum(self.edges.keys[:, 1], ~self.edges.keys[:, 1])
