"""Estimates of the window densities: lines 9 to 11 of Algorithms 1 and 2."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.basis import Basis
from jaxrl_bmdp.pomdp.embed_to_control.oracles import Oracle
from jaxrl_bmdp.pomdp.embed_to_control.tensors import (
    compute_moment,
    compute_outer_product,
    transform_axes,
)
from jaxrl_bmdp.pomdp.embed_to_control.windows import Windows
from jaxrl_bmdp.pomdp.probability import einsum


@stored("pomdp.etc.estimates")
class Estimates(struct.PyTreeNode):
    """The statistics of each layer's windows.

    Attributes:
        densities: `[H, A^n, O^(n+1)]` the probability of a window's symbols, given its actions.
        rewards: `[H, A^(l+1), O^(l+1)]` the mean of the layer's reward times the indicator of the
            symbols up to it, given the actions up to it.
    """

    densities: Array
    rewards: Array

    @classmethod
    def make_zeros(cls, windows: Windows) -> Estimates:
        horizon, actions, symbols = windows.horizon, windows.num_actions, windows.num_symbols
        return cls(
            jnp.zeros((horizon, actions**windows.length, symbols ** (windows.length + 1))),
            jnp.zeros((horizon, actions ** (windows.past + 1), symbols ** (windows.past + 1))),
        )


def estimate_densities(
    key: Array,
    data: Trajectories,
    iteration_count: Array,
    windows: Windows,
    basis: Basis | None,
    oracle: Oracle,
) -> Estimates:
    """Estimates the densities from the first `iteration_count` iterations in `data`.

    Real observations are counted in the soft cells of `basis`, and the oracle's density is
    integrated over the same cells.

    Returns:
        Three stacked estimates: the oracle's; the empirical frequencies; and the frequencies with
        the sign of every other iteration flipped, which leaves only their sampling noise.
    """
    symbol_count, positions = windows.num_symbols, jnp.arange(windows.length + 1)
    by_window = jax.tree.map(
        lambda leaf: leaf.reshape(-1, windows.horizon, windows.count_per_layer, *leaf.shape[1:]),
        data,
    )
    iterations = jnp.arange(len(by_window.actions))
    weights = (iterations < iteration_count) / iteration_count
    signs = (iterations < iteration_count // 2 * 2) * (1 - 2 * (iterations % 2)) / iteration_count
    padding = jax.nn.one_hot(0, symbol_count)
    overlap = jnp.eye(symbol_count) if basis is None else basis.overlap(basis)

    def estimate_layer(layer: Array) -> Estimates:
        layers = layer - windows.past + positions
        is_in_episode = ((layers >= 0) & (layers <= windows.horizon))[:, None]
        obs = by_window.observations[:, layer][:, :, jnp.clip(layers, 0, windows.horizon)]
        obs = obs.swapaxes(0, 1)
        cells = jax.nn.one_hot(obs[..., 0], symbol_count) if basis is None else basis.cells(obs)
        cells = jnp.where(is_in_episode, cells, padding)
        rewards = by_window.rewards[:, layer, :, layer].T[..., None]
        rewards = rewards * compute_outer_product(cells[:, :, : windows.past + 1])
        rewards = rewards.reshape(-1, windows.num_actions**windows.future, *rewards.shape[1:])

        def compute_frequencies(weights: Array) -> Estimates:
            densities = jax.vmap(compute_moment, in_axes=(0, None))(cells, weights)
            return Estimates(densities, einsum("t,uto->uo", weights, rewards.mean(1)))

        estimate = frequencies = compute_frequencies(weights)
        if basis is not None:
            keys = derive_keys(key, layer, (len(obs),))
            mixtures = jax.vmap(lambda key, obs: oracle(key, basis, obs, weights))(keys, obs)
            if mixtures.shape != (expected := frequencies.densities.shape):
                raise ValueError(
                    f"oracle must return {expected[1]} weights, one for each product of basis "
                    f"densities, but returned shape {mixtures.shape[1:]}"
                )
            channels = jnp.where(is_in_episode[..., None], overlap, padding)
            estimate = estimate.replace(densities=transform_axes(mixtures, channels))
        noise = compute_frequencies(signs)
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), estimate, frequencies, noise)

    by_layer = jax.lax.map(estimate_layer, jnp.arange(windows.horizon))
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), by_layer)
