"""A Block MDP is a layered latent model observed through an emission."""

from collections.abc import Callable
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp.core.formatting import format_fields
from jaxrl_bmdp.core.memory import check_memory
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.core.tabular import LatentModel
from jaxrl_bmdp.core.validation import check_size, make_jit_argument
from jaxrl_bmdp.envs.emissions import Emission, Hadamard, Memoryless, Tabular
from jaxrl_bmdp.io.tags import stored

_TRANSITION_STREAM = 1  # For transitions and rewards. Emissions use stream 0 of the same key.


@stored("envs.position")
class BlockMDPState(struct.PyTreeNode):
    """The state of an episode of a `BlockMDP`. Only analysis code may read it."""

    latent: Array
    layer: Array
    memory: PyTree


def _sample_index(uniform: Array, probabilities: Array) -> Array:
    """Inverts the distribution function. An entry with probability 0 is never sampled."""
    cumulative = jnp.cumsum(probabilities)
    is_below = (cumulative <= uniform * cumulative[-1]) & (cumulative < cumulative[-1])
    return is_below.sum(dtype=jnp.int32)


@stored("envs.block_mdp")
class BlockMDP(struct.PyTreeNode):
    """An environment with a known latent model, so that `analysis` has exact answers for it.

    Attributes:
        model: The latent dynamics and mean rewards.
        reward_chance: `[H, S, A]`. The probability of a nonzero reward, which is then the mean
            reward divided by this probability.
        emission: Samples the observation of each state.
    """

    model: LatentModel
    reward_chance: Array
    emission: Emission

    def __repr__(self) -> str:
        return format_fields(self)

    @property
    def horizon(self) -> int:
        return self.model.horizon

    @property
    def num_actions(self) -> int:
        return self.model.num_actions

    @property
    def num_states(self) -> int:
        """The number of latent states in a layer."""
        return self.model.num_states

    def reset(self, key: Array) -> tuple[Array, BlockMDPState]:
        memory_key, emission_key = derive_keys(key, 0, (2,))
        uniform = jax.random.uniform(make_philox_key(key, _TRANSITION_STREAM), dtype=jnp.float32)
        latent = _sample_index(uniform, self.model.start)
        layer = jnp.zeros((), jnp.int32)
        return self._emit_observation(emission_key, self.emission.init(memory_key), latent, layer)

    def step(
        self, key: Array, state: BlockMDPState, action: Array
    ) -> tuple[Array, BlockMDPState, Array]:
        transition_uniform, reward_uniform = jax.random.uniform(
            make_philox_key(key, _TRANSITION_STREAM), (2,), jnp.float32
        )
        index = (state.layer, state.latent, action)
        latent = _sample_index(transition_uniform, self.model.transitions[index])
        probability = self.reward_chance[index]
        reward = jnp.where(reward_uniform < probability, self.model.rewards[index] / probability, 0)
        return *self._emit_observation(key, state.memory, latent, state.layer + 1), reward

    def _emit_observation(
        self, key: Array, memory: PyTree, latent: Array, layer: Array
    ) -> tuple[Array, BlockMDPState]:
        obs, memory = self.emission.emit(key, memory, latent, layer)
        return obs, BlockMDPState(latent, layer, memory)


class Appearance(TypedDict, total=False):
    """The observation options of built-in Block MDPs. The default emission is `Hadamard`.

    Attributes:
        noise: The standard deviation of the observation noise; 0.1 by default.
        distractors: The number of distractor bits.
        nonlinear: Whether states have equal means.
        emission: An `Emission` that replaces those three, such as `Tabular()`, or a function
            `(key, state, layer) -> obs`.
    """

    noise: float
    distractors: int
    nonlinear: bool
    emission: Emission | Callable[[Array, Array, Array], Array]


def _make_emission(model: LatentModel, appearance: Appearance) -> Emission:
    if unknown := appearance.keys() - Appearance.__annotations__.keys():
        raise TypeError(
            f"unknown options {sorted(unknown)}; see envs.Appearance for the valid ones"
        )
    if "emission" in appearance:
        if len(appearance) > 1:
            raise ValueError("emission replaces noise, distractors and nonlinear; pass it alone")
        emission = appearance["emission"]
        if isinstance(emission, type) or not (hasattr(emission, "emit") or callable(emission)):
            raise TypeError(
                "emission must be an Emission instance or a function (key, state, layer) -> obs, "
                f"but is {emission!r}"
            )
        return make_jit_argument(emission) if hasattr(emission, "emit") else Memoryless(emission)
    noise = appearance.get("noise", 0.1)
    if not is_traced(noise) and not 0 <= noise < np.inf:
        raise ValueError(f"noise must be finite and at least 0, but is {noise}")
    return Hadamard(
        model.num_states,
        model.horizon,
        noise=noise if is_traced(noise) else float(noise),
        distractors=check_size("distractors", appearance.get("distractors", 0), minimum=0),
        nonlinear=bool(appearance.get("nonlinear", False)),
    )


def check_model_size(horizon: int, num_states: int, num_actions: int) -> None:
    """Refuses to build a model whose tables, with their copies, cannot fit in memory."""
    word_count = 4 * horizon * num_states**2 * num_actions
    check_memory(word_count, "lower the horizon, the states or the actions")


def attach_emission(model: LatentModel, reward_chance: Array, appearance: Appearance) -> BlockMDP:
    """Builds a `BlockMDP` from a valid latent model and the observation options."""
    return BlockMDP(model, reward_chance, _make_emission(model, appearance))


def _check_distribution(name: str, probabilities: Array) -> None:
    if is_traced(probabilities):
        return
    rows = np.atleast_2d(probabilities)
    is_invalid = ~(rows >= 0).all(axis=-1) | ~(np.abs(rows.sum(axis=-1) - 1) < 1e-4)
    if is_invalid.any():
        row = tuple(np.argwhere(is_invalid)[0].tolist())
        label = f"{name}{list(row)}" if probabilities.ndim > 1 else name
        raise ValueError(f"{label} must be probabilities that sum to 1, but is {rows[row]}")


def block_mdp(
    start: ArrayLike,
    transitions: ArrayLike,
    rewards: ArrayLike,
    *,
    reward_chance: ArrayLike = 1.0,
    **appearance: Unpack[Appearance],
) -> BlockMDP:
    """Builds a Block MDP from your own arrays.

    Args:
        start: `[S]` the probability of each first state.
        transitions: `[H, S, A, S]` the probability of each next state.
        rewards: `[H, S, A]` mean rewards.
        reward_chance: Makes rewards random; see `BlockMDP`. It broadcasts to `[H, S, A]`.
        **appearance: See `Appearance`.

    >>> stay = jnp.broadcast_to(jnp.eye(2)[:, None], (5, 2, 3, 2))
    >>> env = block_mdp([0.5, 0.5], stay, jnp.ones((5, 2, 3)), distractors=4)
    >>> env.horizon, env.num_states, env.num_actions
    (5, 2, 3)
    """
    arrays = (jnp.asarray(each, jnp.float32) for each in (start, transitions, rewards))
    model, probability = LatentModel(*arrays), jnp.asarray(reward_chance, jnp.float32)
    shape = model.transitions.shape
    if len(shape) != 4 or shape[1] != shape[3] or 0 in shape:
        raise ValueError(
            f"transitions must have shape [horizon, states, actions, states], but has {shape}"
        )
    for name, expected in (("start", shape[1:2]), ("rewards", shape[:3])):
        if (actual := getattr(model, name).shape) != expected:
            raise ValueError(
                f"{name} must have shape {expected} to match transitions, not {actual}"
            )
    _check_distribution("start", model.start)
    _check_distribution("transitions", model.transitions)
    if not is_traced(model.rewards) and not np.isfinite(np.asarray(model.rewards)).all():
        raise ValueError("rewards must be finite, but contains NaN or infinity")
    if not is_traced(probability) and not np.all((probability > 0) & (probability <= 1)):
        raise ValueError("reward_chance must be above 0 and at most 1")
    sizes = zip(reversed(probability.shape), reversed(shape[:3]), strict=False)
    if probability.ndim > 3 or any(size not in (1, full_size) for size, full_size in sizes):
        raise ValueError(f"reward_chance must broadcast to {shape[:3]}, but is {probability.shape}")
    return attach_emission(model, jnp.broadcast_to(probability, shape[:3]), appearance)


def tabular(env: BlockMDP) -> BlockMDP:
    """The same environment, with the latent state as an integer observation."""
    return env.replace(emission=Tabular())
