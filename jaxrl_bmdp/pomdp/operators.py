"""The objects of Wang, Cai, Yang and Wang, "Embed to Control Partially Observed Systems".

All can be jitted, with `future` (the paper's k) and `past` (its l) static. Layers count from 0.

A window of n actions and n + 1 symbols is one flat index: its actions, then its symbols, the
earliest varying slowest. So a future window has Z = A^k O^(k+1) values. Before the start and past
the horizon a window holds symbol 0. Emissions may depend on the action before them, so the
operators of a layer have a leading axis for that action. For a model with real observations, the
symbols are its basis densities, and a vector holds the weights of their products.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp.pomdp.model import Model, check_indices
from jaxrl_bmdp.pomdp.probability import TINY, einsum

# Singular values below this fraction of the largest count as zero.
_RANK_TOLERANCE = 1e-4


def _compute_windows(model: Model, layer: ArrayLike, length: int) -> Array:
    """`[A, A^n, O^(n+1), S]` the probability of each window of n = `length` actions, by state."""
    windows = model.emission(layer + length).mT[:, None]
    for offset in reversed(range(length)):
        propagated = einsum("ast,auot->auos", model.transition(layer + offset), windows)
        windows = einsum("psx,auos->pauxos", model.emission(layer + offset), propagated)
        windows = windows.reshape(
            model.num_actions, model.num_actions ** (length - offset), -1, model.num_states
        )
    return windows


def forward_emission(model: Model, layer: ArrayLike, *, future: int) -> Array:
    """U, Definition 3.4: `[A, Z, S]` the probability of each future window, given the state."""
    return _compute_windows(model, layer, future).reshape(model.num_actions, -1, model.num_states)


def pseudo_inverse(forward: Array, features: Array | None = None) -> Array:
    """U†, equation (3.3): the `[..., S, Z]` inverse of a `[..., Z, S]` forward emission.

    Args:
        features: ψ, `[d, S]` distributions whose span holds every reachable state distribution.
            With them U need only have rank d. By default, the S states themselves.
    """
    if features is None:
        return jnp.linalg.pinv(forward, rtol=_RANK_TOLERANCE)
    inverse = pseudo_inverse(einsum("...zs,qs->...zq", forward, features))
    return einsum("qs,...qz->...sz", features, inverse)


def propagate_states(model: Model, layer: ArrayLike, states: Array, *, future: int) -> Array:
    """B after U†: `[A, W, S]` state weights, by previous action, to `[A, W, A, O, Z]` densities."""
    predicted = einsum("pws,pso,ast->pwaot", states, model.emission(layer), model.transition(layer))
    return einsum("pwaot,azt->pwaoz", predicted, forward_emission(model, layer + 1, future=future))


def apply_bellman_operator(
    model: Model, layer: ArrayLike, densities: Array, *, future: int, features: Array | None = None
) -> Array:
    """B X without building B: `[A, W, Z]` densities, by previous action, to `[A, W, A, O, Z]`."""
    inverse = pseudo_inverse(forward_emission(model, layer, future=future), features)
    states = einsum("psz,pwz->pws", inverse, densities)
    return propagate_states(model, layer, states, future=future)


def bellman_operator(
    model: Model, layer: ArrayLike, *, future: int, features: Array | None = None
) -> Array:
    """B, Definition 3.7: `[A, A, O, Z, Z]`, a matrix by previous action, action and symbol."""
    size = model.num_actions**future * model.num_observations ** (future + 1)
    units = jnp.tile(jnp.eye(size), (model.num_actions, 1, 1))
    return jnp.moveaxis(
        apply_bellman_operator(model, layer, units, future=future, features=features), 1, -1
    )


def first_density(model: Model, *, future: int) -> Array:
    """b₁ of Lemma 3.8: `[Z]` the probability of each first window."""
    return einsum("zs,s->z", forward_emission(model, 0, future=future)[0], model.start)


def embedding(
    model: Model, observations: Array, actions: Array, *, future: int, features: Array | None = None
) -> Array:
    """`[Z]` the product of Bellman operators and b₁, for a history of n symbols and n actions.

    It is the joint probability of the history and each future window. By Lemma 3.8, its sum over
    A^k is the probability of the history.

    >>> from jaxrl_bmdp.pomdp import overcomplete
    >>> history = jnp.array([0, 1, 0]), jnp.array([0, 0, 0])
    >>> round(float(embedding(overcomplete(), *history, future=1).sum() / 2), 4)
    0.1898
    """

    def apply_step(density: Array, inputs: tuple[Array, ...]) -> tuple[Array, None]:
        layer, previous, action, obs = inputs
        densities = jnp.tile(density, (model.num_actions, 1, 1))
        propagated = apply_bellman_operator(
            model, layer, densities, future=future, features=features
        )
        return propagated[previous, 0, action, obs], None

    is_valid = check_indices("observations", observations, model.num_observations)
    is_valid &= check_indices("actions", actions, model.num_actions)
    actions = jnp.asarray(actions)
    inputs = jnp.arange(len(actions)), jnp.roll(actions, 1), actions, jnp.asarray(observations)
    density = jax.lax.scan(apply_step, first_density(model, future=future), inputs)[0]
    return jnp.where(is_valid, density, jnp.nan)


def window_density(
    model: Model, layer: ArrayLike, roll_in: Array, *, future: int, past: int
) -> Array:
    """`[A^n, O^(n+1)]` the distribution under each n = l + k + 1 actions from `layer - past`.

    Args:
        roll_in: `[A, S]` the probability of each previous action and state at `layer - past`.
    """
    return einsum("puos,ps->uo", _compute_windows(model, layer - past, past + future + 1), roll_in)


def density_maps(
    density: Array, *, num_actions: int, num_observations: int, past: int
) -> tuple[Array, Array]:
    """X and Y, (3.6) and (3.7), from a `window_density` or an estimate of one.

    Returns:
        X as `[A, W, Z]` and Y as `[A, W, A, O, Z]`. The first axis is the last action of the past
        window, and W = A^(l-1) O^l covers the rest of it.
    """
    prefix_count, history_count = num_actions ** (past - 1), num_observations**past

    def split_past_window(density: Array) -> Array:
        split = density.reshape(
            prefix_count, num_actions, -1, history_count, density.shape[1] // history_count
        )
        return split.transpose(1, 0, 3, 2, 4).reshape(
            num_actions, prefix_count * history_count, -1, split.shape[-1]
        )

    shorter = density.reshape(len(density) // num_actions, num_actions, -1, num_observations)
    before, after = split_past_window(shorter.sum(-1).mean(1)), split_past_window(density)
    batch = after.shape[:2]
    after = after.reshape(*batch, num_actions, after.shape[2] // num_actions, num_observations, -1)
    after = after.swapaxes(3, 4).reshape(*batch, num_actions, num_observations, -1)
    return before.reshape(*batch, -1), after


def integrate_residuals(residuals: Array, *, past: int) -> Array:
    """`[A^(l+1)]` the L1 norm of `[A, W, A, O, Z]` residuals, for each sequence of actions."""
    action_count, symbol_count = residuals.shape[2:4]
    norms = jnp.abs(residuals).sum((-2, -1))
    return norms.reshape(-1, symbol_count**past, action_count).sum(1).ravel()


def bellman_loss(
    model: Model, layer: ArrayLike, density: Array, *, future: int, past: int
) -> Array:
    """L, equation (4.3): the L1 norm of B X - Y, for the worst actions up to `layer`."""
    sizes = {"num_actions": model.num_actions, "num_observations": model.num_observations}
    before, after = density_maps(density, past=past, **sizes)
    residuals = apply_bellman_operator(model, layer, before, future=future) - after
    return integrate_residuals(residuals, past=past).max()


def _compute_inverse_norm(operator: Array, features: Array | None = None) -> Array:
    """The largest 1-to-1 norm of the left inverses of `[..., Z, S]`; infinite if one has none."""
    inverse = pseudo_inverse(operator, features)
    expected = jnp.eye(operator.shape[-1]) if features is None else features
    recovered = einsum("...sz,...zt,qt->...qs", inverse, operator, expected)
    return jnp.where(
        jnp.abs(recovered - expected).max() < 0.01, abs(inverse).sum(-2).max(), jnp.inf
    )


def future_sufficiency(
    model: Model, layer: ArrayLike, *, future: int, features: Array | None = None
) -> Array:
    """The constant nu of Assumption 5.1: the norm of U†, or infinity if `future` is too short.

    >>> from jaxrl_bmdp.pomdp import overcomplete
    >>> [bool(future_sufficiency(overcomplete(), 0, future=k) < jnp.inf) for k in (0, 1)]
    [False, True]
    """
    return _compute_inverse_norm(forward_emission(model, layer, future=future), features)


def past_sufficiency(model: Model, layer: ArrayLike, roll_in: Array, *, past: int) -> Array:
    """The constant gamma of Assumption 5.2: the norm of the left inverse of F.

    The states are the bottleneck factors. It is infinite if the past window does not distinguish
    them, as at the start of an episode.

    Args:
        roll_in: `[A, S]` the probability of each previous action and state at `layer - past`.
    """

    def extend_window(joint: Array, at: ArrayLike) -> Array:
        predicted = einsum("pws,pso,ast->apwot", joint, model.emission(at), model.transition(at))
        return predicted.reshape(model.num_actions, -1, model.num_states)

    first = einsum(
        "ps,pso,ast->aot", roll_in, model.emission(layer - past), model.transition(layer - past)
    )
    joint = functools.reduce(
        extend_window, [layer - back for back in range(past - 1, 0, -1)], first
    )
    joint = joint.reshape(model.num_actions**past, -1, model.num_states)
    reverse = joint / (joint.sum(1, keepdims=True) + TINY)
    return _compute_inverse_norm(reverse.reshape(-1, model.num_states))
