"""A layered tabular model, known or learned, and dynamic programming on it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp.io.tags import stored

_RELATIVE_TOLERANCE = 2e-6


def compute_expectation(transitions: Array, values: Array) -> Array:
    """`transitions @ values` at full precision on every device."""
    return (transitions * values).sum(axis=-1)


def argmax_with_tolerance(values: Array, axis: int = -1) -> Array:
    """The argmax, with values that differ only by rounding taken as tied.

    Rounding differs between devices, and under `vmap`, so it must not choose among equal actions.
    """
    best = values.max(axis, keepdims=True)
    return (values >= best - _RELATIVE_TOLERANCE * jnp.abs(best)).argmax(axis).astype(jnp.int32)


@stored("core.latent_model")
class LatentModel(struct.PyTreeNode):
    """H layers of S states and A actions.

    A row of `transitions` may sum to less than 1. The missing probability ends the episode.

    Attributes:
        start: `[S]` the probability of each first state.
        transitions: `[H, S, A, S]` the probability of each next state.
        rewards: `[H, S, A]` mean rewards.
    """

    start: Array
    transitions: Array
    rewards: Array

    @property
    def horizon(self) -> int:
        return self.transitions.shape[-4]

    @property
    def num_states(self) -> int:
        return self.transitions.shape[-3]

    @property
    def num_actions(self) -> int:
        return self.transitions.shape[-2]

    def action_values(self, choices: Array | None = None) -> Array:
        """`[H, S, A]` optimal action values, or those of the action probabilities `choices`."""

        def apply_backup(next_values: Array, layer: tuple[Any, ...]) -> tuple[Array, Array]:
            transitions, rewards, probabilities = layer
            values = rewards + compute_expectation(transitions, next_values)
            if probabilities is None:
                return values.max(-1), values
            return compute_expectation(probabilities, values), values

        terminal = jnp.zeros(self.num_states, jnp.result_type(self.transitions, self.rewards))
        layers = (self.transitions, self.rewards, choices)
        return jax.lax.scan(apply_backup, terminal, layers, reverse=True)[1]

    def value(self, choices: Array | None = None) -> Array:
        """The optimal value, or that of the `[H, S, A]` action probabilities `choices`."""
        values = self.action_values(choices)[0]
        first = values.max(-1) if choices is None else compute_expectation(choices[0], values)
        return compute_expectation(self.start, first)

    def aimed_at(self, layer: ArrayLike, state: ArrayLike) -> LatentModel:
        """The same dynamics, with reward 1 for reaching `state` at `layer`, and 0 otherwise."""
        is_last_step = jnp.arange(1, self.horizon + 1) == layer
        rewards = is_last_step[:, None, None] * jnp.asarray(self.transitions)[..., state]
        return self.replace(rewards=rewards)

    def routes(self, layer: ArrayLike) -> tuple[Array, Array]:
        """The optimal policy for reaching each state of `layer`.

        Returns:
            `[S, H, S]` the actions for each target, and `[S]` the probability that they reach it.
        """
        states = jnp.arange(self.num_states)
        values = jax.vmap(lambda state: self.aimed_at(layer, state).action_values())(states)
        probability = jnp.where(
            layer == 0, self.start, compute_expectation(self.start, values[:, 0].max(-1))
        )
        return argmax_with_tolerance(values), probability
