"""Built-in POMDPs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bmdp.core.validation import check_key, check_size
from jaxrl_bmdp.pomdp.basis import Basis, Rings
from jaxrl_bmdp.pomdp.construction import make_model
from jaxrl_bmdp.pomdp.gaussians import Gaussians
from jaxrl_bmdp.pomdp.low_rank import LowRank
from jaxrl_bmdp.pomdp.model import Model


def _make_triangle_basis(scale: float) -> Gaussians:
    """Three Gaussians, evenly spaced on the unit circle."""
    angles = 2 * np.pi * np.arange(3) / 3
    corners: Any = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return Gaussians(corners, corners * 0 + scale)


def tiger(*, horizon: int = 5) -> Model:
    """Kaelbling, Littman and Cassandra's Tiger.

    Listening costs 1, and is correct 85% of the time. Opening the tiger's door costs 100, the
    other gives 10, and either resamples the tiger's position.
    """
    uniform = np.full((2, 2), 0.5)
    return make_model(
        start=uniform[0],
        transitions=[np.eye(2), uniform, uniform],
        emissions=[[[0.85, 0.15], [0.15, 0.85]], uniform, uniform],
        rewards=[[-1, -1], [-100, 10], [10, -100]],
        horizon=horizon,
    ).replace(
        state_names=("tiger-left", "tiger-right"),
        action_names=("listen", "open-left", "open-right"),
        observation_names=("hear-left", "hear-right"),
    )


def noisy_lock(
    key: Array, *, horizon: int = 9, num_actions: int = 4, plane: bool = False, rings: bool = False
) -> Model:
    """A lock with one secret action a step, sampled from `key`.

    The states are good, dead and prize. A wrong action leads to the dead state for ever, and the
    last secret action gives 1 and emits the prize. Good and dead emit each other's symbol 15% of
    the time.

    Args:
        plane: Whether the three symbols are observed as points on the unit circle, with Gaussian
            noise of standard deviation 0.3.
        rings: Whether they are observed as points on concentric rings of radius 1, 2 and 3.
    """
    if plane and rings:
        raise ValueError("plane and rings are both set; pass at most one of them")
    horizon, num_actions = check_size("horizon", horizon), check_size("num_actions", num_actions, 2)
    good, dead, prize = range(3)
    secrets = jax.random.randint(check_key(key), (horizon,), 0, num_actions, jnp.int32)
    next_on_success = jnp.full(horizon, good).at[-1].set(prize)
    next_states = jnp.full((horizon, num_actions, 3), dead)
    next_states = next_states.at[jnp.arange(horizon), secrets, good].set(next_on_success)
    emissions = jnp.array([[0.85, 0.15, 0], [0.15, 0.85, 0], [0, 0, 1]])
    basis: Basis | None = _make_triangle_basis(0.3) if plane else None
    if rings:
        basis = Rings.create(jnp.array([1.0, 2.0, 3.0]), log_width=0.1)
    return Model(
        start=jax.nn.one_hot(good, 3),
        transitions=jax.nn.one_hot(next_states, 3),
        emissions=jnp.tile(emissions, (1, num_actions, 1, 1)),
        first_emissions=emissions,
        rewards=(next_states == prize).astype(float),
        basis=basis,
        horizon=horizon,
    )


def overcomplete(*, horizon: int = 6) -> Model:
    """Four states and two symbols, so that `future` must be at least 1.

    The state is two bits, of which the front one is observed with 90% accuracy. Either action
    swaps the bits, and gives 1 if it names the one that was hidden. Action 1 also flips the bit
    that goes to the back. Then one time in ten, the state is resampled.
    """
    front, back = np.divmod(np.arange(4), 2)
    swaps = np.eye(4)[[2 * back + front, 2 * back + 1 - front]]
    return make_model(
        start=np.full(4, 0.25),
        transitions=0.9 * swaps + 0.1 / 4,
        emissions=0.1 + 0.8 * np.eye(2)[front],
        rewards=[back == 0, back == 1],
        horizon=horizon,
    )


def beacons(*, horizon: int = 6) -> LowRank:
    """A rank-3 problem in the plane, where evidence must be gathered over many steps.

    The state lies near one of three beacons on the unit circle, and is observed with noise of
    standard deviation 1. At step h, action h mod 3 resamples the beacon 3% of the time, and the
    others half the time. The last action gives 1 for naming the beacon.
    """
    horizon = check_size("horizon", horizon)
    persistence = jnp.where(jnp.arange(horizon)[:, None] % 3 == jnp.arange(3), 0.97, 0.5)[
        ..., None, None
    ]
    return LowRank(
        start=jnp.full(3, 1 / 3, float),
        factors=_make_triangle_basis(0.25),
        moves=persistence * jnp.eye(3) + (1 - persistence) / 3,
        payoffs=jnp.zeros((horizon, 3, 3)).at[-1].set(jnp.eye(3)),
        noise=1.0,
        horizon=horizon,
    )
