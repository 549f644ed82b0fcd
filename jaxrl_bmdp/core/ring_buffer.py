"""The indices of a buffer that keeps the latest episodes."""

import jax.numpy as jnp
from jax import Array


class RingBuffer:
    """A base for pytrees that hold episode i in row i mod `capacity`.

    Attributes:
        count: The number of episodes that were ever appended. A subclass declares it as a field.
    """

    count: Array

    @property
    def capacity(self) -> int:
        raise NotImplementedError

    @property
    def size(self) -> Array:
        """The number of leading rows that are filled."""
        return jnp.minimum(self.count, self.capacity)

    @property
    def is_filled(self) -> Array:
        """`[capacity, 1]`."""
        return jnp.arange(self.capacity)[:, None] < self.count

    def get_next_rows(self, episode_count: int) -> Array:
        """The rows of the next `episode_count` episodes."""
        return (self.count + jnp.arange(episode_count, dtype=jnp.int32)) % self.capacity
