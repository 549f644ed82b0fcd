"""Small Block MDPs that distinguish between methods, and random ones."""

from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bmdp.core.validation import check_index, check_key, check_size
from jaxrl_bmdp.envs.layered import Appearance, BlockMDP, block_mdp, check_model_size


def diamonds(key: Array, *, count: int = 10, **appearance: Unpack[Appearance]) -> BlockMDP:
    """Samples `count` diamonds in a row, on which covers do not compose.

    From z, action 0 reaches u with probability 0.6, action 1 reaches v with probability 0.6, and
    action 2 reaches u or v uniformly. One correct action in u, and another in v, leads to the next
    z. All else leads to the dead state. One action in the last z has reward 1, so the horizon is
    `2 * count + 1`.

    The best policies for u and for v each lose 40% of the episodes; the best for z loses none.
    States are (z, unused, dead) in even layers, and (u, v, dead) in odd ones.
    """
    count = check_size("count", count)
    u, v, dead = np.eye(3)
    fork = np.array([[0.6 * u + 0.4 * dead, 0.6 * v + 0.4 * dead, (u + v) / 2], *[[dead] * 3] * 2])
    orders = jax.random.permutation(
        check_key(key), jnp.tile(jnp.arange(3), (count + 1, 1)), axis=1, independent=True
    )
    is_correct = jax.nn.one_hot(orders, 3, dtype=bool) & np.array([True, True, False])[:, None]
    joins = jnp.where(is_correct[..., None], u, dead)
    transitions = jnp.stack([jnp.broadcast_to(fork, joins.shape), joins], axis=1)
    transitions = transitions.reshape(-1, 3, 3, 3)[:-1].at[-1].set(dead)
    rewards = jnp.zeros(transitions.shape[:3]).at[-1, 0, orders[-1, 0]].set(1.0)
    return block_mdp(u, transitions, rewards, **appearance)


def twins(key: Array, *, paid: int = 0, **appearance: Unpack[Appearance]) -> BlockMDP:
    """Samples an MDP of horizon 4 in which one-step inverse kinematics merges two states.

    The first action chooses u or v. From u the two actions lead to p and q, and from v to p' and
    q'. Only (p, 0) and (p', 1) continue, to goals 0 and 1. The last action has reward 1 in goal
    `paid`. `key` permutes the actions of each layer.

    States are (u, v) in layer 1, (p, q, p', q') in layer 2, and (goal 0, goal 1, dead) in layer 3.
    """
    check_index("paid", paid, 2)
    successors = np.full((4, 4, 2), 2)
    successors[0, 0] = (0, 1)
    successors[1, :2] = ((0, 1), (2, 3))
    successors[2, 0, 0], successors[2, 2, 1] = 0, 1
    swapped = jax.random.bernoulli(check_key(key), shape=(4, 1, 1))
    transitions = jax.nn.one_hot(jnp.where(swapped, successors[..., ::-1], successors), 4)
    rewards = jnp.zeros((4, 4, 2)).at[3, paid].set(1.0)
    return block_mdp(np.eye(4)[0], transitions, rewards, **appearance)


def random_block_mdp(
    key: Array,
    *,
    horizon: int = 10,
    num_states: int = 8,
    num_actions: int = 4,
    concentration: float = 0.3,
    **appearance: Unpack[Appearance],
) -> BlockMDP:
    """Samples every distribution from a Dirichlet, and mean rewards uniformly from [0, 1].

    Rewards are 0 or 1. A lower `concentration` makes transitions closer to deterministic.
    """
    if not concentration > 0:
        raise ValueError(f"concentration must be above 0, but is {concentration}")
    shape = (
        check_size("horizon", horizon),
        check_size("num_states", num_states),
        check_size("num_actions", num_actions),
    )
    check_model_size(*shape)
    rows_key, reward_key = jax.random.split(check_key(key))
    prior = jnp.full(num_states, concentration)
    rows = jax.random.dirichlet(rows_key, prior, (1 + int(np.prod(shape)),))
    rewards = jax.random.uniform(reward_key, shape, minval=1e-6)
    transitions = rows[1:].reshape(*shape, num_states)
    return block_mdp(rows[0], transitions, rewards, reward_chance=rewards, **appearance)
