"""An environment that ends early, and what both exports must report for it."""

import jax.numpy as jnp


class Counter:
    """Adds the action to a counter, which terminates at 3 and is truncated at 4. Rewards are 1."""

    horizon, num_actions = 3, 5

    def __init__(self, start=0):
        self.start = start

    def reset(self, key):
        return jnp.int32(self.start), jnp.int32(self.start)

    def step(self, key, state, action):
        return state + action, state + action, jnp.float32(1)

    def is_terminal(self, state):
        return state == 3

    def is_truncated(self, state):
        return state == 4


RUNNING = (1, False, False)
END_CASES = [
    (0, [1, 2], [RUNNING, (1, True, False)]),
    (0, [4], [(1, False, True)]),
    (0, [0, 0, 0], [RUNNING, RUNNING, (1, False, True)]),
    (0, [1, 1, 1], [RUNNING, RUNNING, (1, True, False)]),
    (3, [2], [(0, True, False)]),
]
"""The start, the actions, and the expected `(reward, terminated, truncated)` of each step."""
