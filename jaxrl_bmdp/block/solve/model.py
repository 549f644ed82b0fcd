"""A layered model whose transitions are a list of edges, and dynamic programming on it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.scatter import make_segment_sum
from jaxrl_bmdp._utils.trees import PyTree
from jaxrl_bmdp.core.tabular import LatentModel, argmax_with_tolerance
from jaxrl_bmdp.io.tags import stored


@stored("solve.sparse_model")
class SparseModel(struct.PyTreeNode):
    """H layers over K codes and A actions, which share E edges.

    The probabilities of an action that was never tried sum to 0.

    Attributes:
        start: `[K]` the probability of each first code.
        pairs: `[E]` the code and action that each edge leaves, as `code * A + action`.
        successors: `[E]` the code at which each edge arrives.
        probabilities: `[H, E]` the probability of each edge, given its code and action.
        rewards: `[H, E]` the mean reward of each edge, times `reward_weights`.
        is_terminal: `[E]` whether an edge terminates the episode. `None` means that none does.
        reward_weights: `[H]` the discount of each layer's reward. `None` means 1.
    """

    start: Array
    pairs: Array
    successors: Array
    probabilities: Array
    rewards: Array
    num_actions: int = struct.field(pytree_node=False)
    is_terminal: Array | None = None
    reward_weights: Array | None = None

    @property
    def horizon(self) -> int:
        return self.probabilities.shape[-2]

    @property
    def num_codes(self) -> int:
        return self.start.shape[-1]

    @property
    def is_continuing(self) -> Array:
        """`[E]` whether the episode goes on after an edge."""
        return jnp.ones(self.pairs.shape, bool) if self.is_terminal is None else ~self.is_terminal

    def make_pair_sum(self) -> Callable[[Array], Array]:
        """The function from `[E, ...]` values to their `[K, A, ...]` sums by code and action."""
        sum_segments = make_segment_sum(self.pairs, self.num_codes * self.num_actions)
        return lambda values: sum_segments(values).reshape(-1, self.num_actions, *values.shape[1:])

    def get_next_values(self, values: Array) -> Array:
        """`[E, C]` the `[K, C]` `values` after each edge, which are 0 after termination."""
        return jnp.where(self.is_continuing[:, None], values[self.successors], 0)

    def iterate_backward[T](
        self,
        reduce_actions: Callable[[Array, PyTree], tuple[Array, T]],
        inputs: PyTree,
        last_values: Array,
    ) -> tuple[Array, T]:
        """Backs up C value functions at once, from the last layer to the first.

        Args:
            reduce_actions: Maps one layer's `[K, A, C]` expected next values and its slice of
                `inputs` to `[K, C]` values and an output. It adds any rewards.
            last_values: `[K, C]` the values after the last action.

        Returns:
            The `[K, C]` values of the first layer, and the outputs stacked by layer.
        """

        sum_by_pair = self.make_pair_sum()

        def back_up(values: Array, layer: tuple[Array, PyTree]) -> tuple[Array, T]:
            weighted = layer[0][:, None] * self.get_next_values(values)
            return reduce_actions(sum_by_pair(weighted), layer[1])

        return jax.lax.scan(back_up, last_values, (self.probabilities, inputs), reverse=True)

    def compute_pair_means(self, values: ArrayLike) -> Array:
        """`[H, K, A]` the expectation of `[H, E]` edge values under each code and action."""
        return jax.lax.map(self.make_pair_sum(), self.probabilities * values)

    @jit
    def compute_reachability(self) -> Array:
        """`[H + 1, K]` the relative probability of the likeliest path to each code."""

        def advance(current: Array, probabilities: Array) -> tuple[Array, Array]:
            arriving = probabilities * current[self.pairs // self.num_actions]
            arriving = arriving[:, None] * jnp.stack([self.is_continuing, ~self.is_continuing], 1)
            following = jnp.zeros((len(current), 2), "f4").at[self.successors].max(arriving)
            following /= jnp.maximum(following.max(), 1e-30)
            return following[:, 0], following.max(1)

        return jnp.vstack([self.start, jax.lax.scan(advance, self.start, self.probabilities)[1]])

    @jax.jit
    def plan_actions(self) -> Array:
        """`[H, K]` the optimal actions, among those that were tried."""
        tried, rewards = self.compute_pair_means(1.0) > 0, self.compute_pair_means(self.rewards)

        def maximize(expected: Array, layer: tuple[Array, Array]) -> tuple[Array, Array]:
            values = layer[1] + expected[..., 0]
            # A code without data is as bad as the worst action of its layer.
            lowest = jnp.nan_to_num(values.min(where=layer[0], initial=jnp.inf), posinf=0)
            values = jnp.where(layer[0], values, -jnp.inf)
            return jnp.maximum(values.max(1, keepdims=True), lowest), argmax_with_tolerance(values)

        zeros = jnp.zeros((self.num_codes, 1), jnp.float32)
        return self.iterate_backward(maximize, (tried, rewards), zeros)[1]

    @jax.jit
    def plan_routes(self, layer: ArrayLike, targets: Array) -> Array:
        """`[C, H, K]` the actions that best reach each of `[C]` target codes at `layer`.

        The step into `layer` may terminate the episode, and no earlier one.
        """
        arrivals, sum_by_pair = self.successors[:, None] == targets, self.make_pair_sum()

        def back_up(values: Array, index: Array) -> tuple[Array, Array]:
            later = jnp.where(index + 1 == layer, arrivals, self.get_next_values(values))
            expected = sum_by_pair(self.probabilities[index, :, None] * later)
            return expected.max(1), argmax_with_tolerance(expected, axis=1)

        zeros = jnp.zeros((self.num_codes, len(targets)), jnp.float32)
        actions = jax.lax.scan(back_up, zeros, jnp.arange(self.horizon), reverse=True)[1]
        return actions.transpose(2, 0, 1)

    @jax.jit
    def densify(self, layer_codes: Array) -> LatentModel:
        """The dense model over the `[H + 1, S]` codes of each layer, where -1 is an unused row."""
        size, sum_by_pair = layer_codes.shape[1], self.make_pair_sum()

        def convert_layer(layer: tuple[Array, ...]) -> tuple[Array, Array]:
            probabilities, rewards, codes, next_codes = layer
            sources, actions = jnp.divmod(self.pairs, self.num_actions)
            rows = invert_codes(codes, self.num_codes)[sources]
            columns = invert_codes(next_codes, self.num_codes)[self.successors]
            table = jnp.zeros((size, self.num_actions, size), jnp.float32)
            means = sum_by_pair(probabilities * rewards)[codes] * (codes >= 0)[:, None]
            continuing = probabilities * self.is_continuing
            return table.at[rows, actions, columns].add(continuing, mode="drop"), means

        layers = (self.probabilities, self.rewards, layer_codes[:-1], layer_codes[1:])
        start = self.start[layer_codes[0]] * (layer_codes[0] >= 0)
        return LatentModel(start, *jax.lax.map(convert_layer, layers))


def invert_codes(codes: Array, num_codes: int) -> Array:
    """`[K]` the index of each code among `[S]` codes, or S for a code that is not among them."""
    indices = jnp.arange(len(codes), dtype=jnp.int32)
    table = jnp.full(num_codes, len(codes), jnp.int32)
    return table.at[jnp.where(codes >= 0, codes, num_codes)].set(indices, mode="drop")
