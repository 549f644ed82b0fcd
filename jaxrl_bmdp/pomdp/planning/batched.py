"""Operations on a fixed number of beliefs, which both traceable planners are built from."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp.pomdp.matrices import get_layer
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.planning.backup import Dynamics, back_up_beliefs, predict_joints
from jaxrl_bmdp.pomdp.probability import TINY

_SAMPLES_PER_GAUSSIAN = 16
_CORNER_MASS = 1e-4
_MAX_CANDIDATES = 2048
_MIN_POINTS, _MAX_POINTS = 8, 256
# The default number of points keeps the multiplications of one backup near this number.
_BACKUP_COST = 2**28


def count_symbols(model: Model) -> int:
    """The number of observations of `quantise_observations(model)`."""
    return model.num_observations * (1 if model.basis is None else _SAMPLES_PER_GAUSSIAN)


def quantise_observations(model: Model) -> Model:
    """The model to plan on: a fixed sample of points replaces real observations."""
    if model.basis is None:
        return model
    return model.seen_through(model.basis.quantised(_SAMPLES_PER_GAUSSIAN))


def get_default_point_count(model: Model) -> int:
    """The number of beliefs to back up at once, which is smaller for a larger model."""
    cost_per_pair = model.num_actions * count_symbols(model) * model.num_states
    return min(max(math.isqrt(_BACKUP_COST // cost_per_pair), _MIN_POINTS), _MAX_POINTS)


def get_dynamics(model: Model, layer: ArrayLike) -> Dynamics:
    """The dynamics out of `layer`, stacked over the actions."""
    return Dynamics(get_layer(model.transitions, layer), model.emission(layer + 1).mT)


def predict_successors(model: Model, layer: ArrayLike, beliefs: Array) -> Array:
    """`[N, A, O, S]` the probability of each observation and next state."""
    return jax.vmap(predict_joints, (0, None), 1)(get_dynamics(model, layer), beliefs)


def back_up_layer(
    model: Model, layer: ArrayLike, beliefs: Array, next_vectors: Array
) -> tuple[Array, Array, Array]:
    """The `[N, S]` vectors, `[N]` actions and `[N, O]` edges that are best for `beliefs`."""
    back_up_actions = jax.vmap(back_up_beliefs, (0, None, None), 1)
    values, edges = back_up_actions(get_dynamics(model, layer), beliefs, next_vectors)
    vectors = get_layer(model.rewards, layer) + model.discount * values
    actions = (vectors * beliefs[:, None]).sum(-1).argmax(-1).astype(jnp.int32)
    best = jnp.arange(len(beliefs)), actions
    return vectors[best], actions, edges[best].astype(jnp.int32)


def back_up_informed_bound(model: Model, layer: ArrayLike, next_q_values: Array) -> Array:
    """One step of the fast informed bound, on `[A, S]` action values.

    It is the value if the previous state were revealed along with each observation.
    """

    def back_up_action(dynamics: Dynamics) -> Array:
        values = (dynamics.emissions[:, None] * next_q_values) @ dynamics.transitions.mT
        return values.max(1).sum(0)

    next_values = jax.vmap(back_up_action)(get_dynamics(model, layer))
    return get_layer(model.rewards, layer) + model.discount * next_values


def compute_start_value(model: Model, vectors: Array) -> Array:
    """The expected value of the best of `[N, S]` `vectors` after the first observation."""
    return (model.compute_first_joints() @ vectors.T).max(-1).sum()


def normalise_beliefs(joints: Array) -> Array:
    """Scales rows to sum to 1. Zeros stay exact, because they may multiply huge penalties."""
    totals = joints.sum(-1, keepdims=True)
    return joints / jnp.where(totals > 0, totals, 1)


def _resample_joints(joints: Array) -> Array:
    """Reduces `[B, S]` unnormalised beliefs to `_MAX_CANDIDATES`, by the root of their mass."""
    if len(joints) <= _MAX_CANDIDATES:
        return joints
    weights = jnp.sqrt(joints.sum(-1))
    cumulative = jnp.cumsum(weights)
    # Multiples of the golden ratio are evenly spaced, and not periodic in actions or symbols.
    quantiles = np.arange(1, _MAX_CANDIDATES + 1) * (np.sqrt(5) - 1) / 2 % 1
    kept = jnp.searchsorted(cumulative, quantiles * cumulative[-1])
    return joints[kept] / (weights[kept, None] + TINY)


def select_beliefs(joints: Array, count: int) -> Array:
    """Weighted farthest-point sampling of `count` of the `[..., S]` unnormalised beliefs.

    Each is scaled to the total mass of the beliefs nearest to it.
    """
    state_count = joints.shape[-1]
    joints = _resample_joints(joints.reshape(-1, state_count))
    corners = _CORNER_MASS * jnp.eye(
        state_count if state_count <= _MAX_CANDIDATES else 0, state_count
    )
    joints = jnp.concatenate([joints / joints.sum(), corners])
    mass = joints.sum(-1)
    beliefs = normalise_beliefs(joints)
    weights, columns = jnp.sqrt(mass), beliefs.T

    def select_farthest(carry: tuple[Array, Array], index: Array) -> tuple[tuple, Array]:
        distances, nearest = carry
        selected = beliefs[(weights * distances).argmax()]
        new_distances = jnp.abs(columns - selected[:, None]).sum(0)
        nearest = jnp.where(new_distances < distances, index, nearest)
        return (jnp.minimum(distances, new_distances), nearest), selected

    initial = jnp.full_like(mass, 3), jnp.zeros(len(mass), int)
    (_, nearest), selected = jax.lax.scan(select_farthest, initial, jnp.arange(count))
    return selected * (scatter_add(jnp.zeros(count), nearest, mass)[:, None] + 1e-12)
