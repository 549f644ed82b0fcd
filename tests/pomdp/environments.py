"""Environments with Tiger's sizes, on which both POMDP learners are tested."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl_bmdp import pomdp


def make_penalized_chain(penalty):
    """The state is observed. Action 2 is the best in state 1, and costs `penalty` in state 0."""
    return pomdp.make_model(
        start=[0.5, 0.5],
        transitions=np.full((3, 2, 2), 0.5),
        emissions=np.eye(2),
        rewards=[[0.5, 0.25], [0, 0], [-penalty, 1]],
        horizon=5,
    )


PENALIZED_CHAIN_OPTIMUM = 5 * 0.75


class Auction(struct.PyTreeNode):
    """Action 0 raises the bid from low to high, action 1 sells, and action 2 costs a fee.

    Selling ends the episode, and repeats the observation of a live state. A high bid pays 3, and a
    low one 1. `step` pays a reward after the end, which no learner may see.
    """

    noise: float | None = None
    horizon: int = struct.field(pytree_node=False, default=5)
    num_actions: int = struct.field(pytree_node=False, default=3)
    num_observations: int = struct.field(pytree_node=False, default=2)

    def _observe_bid(self, key, bid):
        return bid if self.noise is None else bid + self.noise * jax.random.normal(key, (1,))

    def reset(self, key):
        return self._observe_bid(key, jnp.int32(0)), (jnp.int32(0), jnp.bool(False))

    def step(self, key, state, action):
        bid, is_sold = state
        reward = jnp.where(is_sold, 100.0, jnp.array([-0.25, 1 + 2 * bid, -0.5])[action])
        bid = jnp.where(action == 0, 1, bid)
        return self._observe_bid(key, bid), (bid, action == 1), reward

    def is_terminal(self, state):
        return state[1]


AUCTION_OPTIMUM = 2.75
