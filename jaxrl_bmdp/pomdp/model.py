"""A known POMDP, as an environment and as a Bayes filter."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp.core.validation import check_index
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.basis import Basis
from jaxrl_bmdp.pomdp.matrices import Matrices, get_layer, multiply_vector, sample_column, to_dense
from jaxrl_bmdp.pomdp.probability import TINY, einsum, sample_index


def check_discount(discount: Any) -> float:
    """Returns `discount` as a float, if it is a number from 0 to 1."""
    if is_traced(discount):
        raise TypeError("discount is traced, but a model's must be static; make it a Python float")
    value = np.asarray(discount).item() if np.ndim(discount) == 0 else discount
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"discount must be a number, but is {discount!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"discount must be from 0 to 1, but is {discount}")
    return float(value)


def _to_array(value: Any) -> Any:
    """Converts a concrete `value` with NumPy, which does not wrap 64-bit integers."""
    return jnp.asarray(value) if is_traced(value) else np.asarray(value)


def check_indices(name: str, indices: Any, size: int) -> Array:
    """Refuses `indices` that are not integers, or are concrete and outside `range(size)`.

    Returns:
        Whether all are in range, which is the only check possible on traced values.
    """
    indices = _to_array(indices)
    if indices.size and indices.dtype.kind not in "iub":
        raise ValueError(f"{name} must have an integer dtype, but has {indices.dtype}")
    check_index(name, indices, size)
    return ((indices >= 0) & (indices < size)).all()


@stored("pomdp.model")
class Model(struct.PyTreeNode):
    """A POMDP with S states, A actions and O symbols, which is also an environment.

    `make_model` builds one from checked arrays. L is the horizon, or 1 for an array that is the
    same at every step. In a large sparse model, the three tables are `SparseMatrices`.

    Attributes:
        start: `[S]` the distribution of the first state.
        transitions: `[L, A, S, S]` the next state's distribution, along the last axis.
        emissions: `[L, A, S, O]` the symbol's distribution, given the action and the next state.
        first_emissions: `[S, O]` the same for the symbol emitted before any action.
        rewards: `[L, A, S]` the expected reward, which `step` returns undiscounted.
        basis: If given, a symbol is not observed itself, but selects the density to sample.
        horizon: The number of actions in an episode, or `None` for the infinite horizon.
        discount: Values and returns weight the reward of step t by `discount ** t`.
    """

    start: Array
    transitions: Matrices
    emissions: Matrices
    first_emissions: Matrices
    rewards: Array
    basis: Basis | None
    horizon: Any = struct.field(pytree_node=False)
    discount: float = struct.field(pytree_node=False, default=1.0)
    state_names: tuple[str, ...] = struct.field(pytree_node=False, default=())
    action_names: tuple[str, ...] = struct.field(pytree_node=False, default=())
    observation_names: tuple[str, ...] = struct.field(pytree_node=False, default=())

    def __post_init__(self) -> None:
        object.__setattr__(self, "discount", check_discount(self.discount))

    @property
    def num_states(self) -> int:
        return self.start.shape[-1]

    @property
    def num_actions(self) -> int:
        return self.transitions.shape[-3]

    @property
    def num_observations(self) -> int:
        return self.emissions.shape[-1]

    @property
    def is_stationary(self) -> bool:
        """Whether the transitions, emissions and rewards are the same at every step."""
        return len(self.transitions) == len(self.emissions) == len(self.rewards) == 1

    def _is_in_episode(self, layer: ArrayLike, first_layer: int = 0) -> Array:
        layer = jnp.asarray(layer)
        return (layer >= first_layer) & (self.horizon is None or layer <= self.horizon)

    def transition(self, layer: ArrayLike) -> Array:
        """`[A, S, S]` the transitions out of `layer`. Outside the episode, the identity."""
        transitions = to_dense(get_layer(self.transitions, layer))
        return jnp.where(self._is_in_episode(layer + 1, 1), transitions, jnp.eye(self.num_states))

    def emission(self, layer: ArrayLike) -> Array:
        """`[A, S, O]` the emissions at `layer`, by previous action. Outside the episode, 0."""
        later = to_dense(get_layer(self.emissions, layer - 1))
        emissions = jnp.where(layer == 0, to_dense(self.first_emissions), later)
        padding = jax.nn.one_hot(0, self.num_observations)
        return jnp.where(self._is_in_episode(layer), emissions, padding)

    def compute_first_joints(self) -> Array:
        """`[O, S]` the probability of each first symbol and first state."""
        return self.start * to_dense(self.first_emissions).T

    def seen_through(self, channel: Array) -> Model:
        """The model that emits other symbols, sampled from these by the `[O, O']` `channel`."""
        return self.replace(
            emissions=einsum("laso,op->lasp", to_dense(self.emissions), channel),
            first_emissions=einsum("so,op->sp", to_dense(self.first_emissions), channel),
            basis=None,
        )

    def reset(self, key: Array) -> tuple[Array, tuple[Array, Array]]:
        latent = sample_index(make_philox_key(key), self.start)
        obs = self._sample_observation(key, self.first_emissions, latent)
        return obs, (jnp.zeros((), jnp.int32), latent)

    def step(
        self, key: Array, state: tuple[Array, Array], action: Array
    ) -> tuple[Array, tuple[Array, Array], Array]:
        check_index("action", action, self.num_actions)
        layer, latent = state

        def get_index(table: Matrices, latent: Array) -> tuple[Array, ...]:
            return jnp.minimum(layer, len(table) - 1), action, latent

        index = get_index(self.transitions, latent)
        next_latent = sample_column(make_philox_key(key), self.transitions, *index)
        obs = self._sample_observation(key, self.emissions, *get_index(self.emissions, next_latent))
        reward = jnp.asarray(self.rewards)[get_index(self.rewards, latent)]
        return obs, (layer + 1, next_latent), reward

    def _sample_observation(self, key: Array, emissions: Matrices, *index: Array) -> Array:
        symbol = sample_column(make_philox_key(key, 1), emissions, *index)
        return symbol if self.basis is None else self.basis.sample(make_philox_key(key, 2), symbol)

    def _check_observation(self, name: str, obs: Any, batch_rank: int = 0) -> Array:
        """Refuses observations of the wrong shape or range. Returns whether they are valid."""
        shape = _to_array(obs).shape[batch_rank:]
        expected = () if self.basis is None else self.basis.means.shape[1:]
        if np.prod(shape) != np.prod(expected):
            raise ValueError(
                f"{name} has shape {list(shape)} for one observation, "
                f"but the model's observations have shape {list(expected)}"
            )
        if self.basis is None:
            return check_indices(name, obs, self.num_observations)
        if not is_traced(obs) and not np.isfinite(obs).all():
            raise ValueError(f"{name} must be finite")
        return jnp.isfinite(jnp.asarray(obs)).all()

    def update(
        self, belief: Array, action: ArrayLike, obs: Array, layer: ArrayLike
    ) -> tuple[Array, Array]:
        """One step of Bayes' filter: `action` was taken under `belief`, and `obs` was observed.

        At `layer` 0, pass `start` and any action. An observation of probability zero is ignored.
        An argument that is out of range raises `ValueError`, or gives NaN if it is traced.

        Returns:
            The `[S]` belief at `layer`, and the log probability (or density) of `obs`.
        """
        if (belief := jnp.asarray(belief)).shape != (self.num_states,):
            raise ValueError(
                f"belief must have shape [{self.num_states}], but has {list(belief.shape)}"
            )
        if self.horizon is not None:
            check_index("layer", layer, self.horizon + 1)
        is_valid = check_indices("action", action, self.num_actions) & self._is_in_episode(layer)
        is_valid &= self._check_observation("obs", obs)
        if self.basis is None:
            symbol = jnp.reshape(jnp.asarray(obs, jnp.int32), ())
            weights, log_scale = jax.nn.one_hot(symbol, self.num_observations), jnp.zeros(())
        else:
            log_densities = self.basis.log_densities(jnp.ravel(jnp.asarray(obs)))
            log_scale = log_densities.max()
            weights = jnp.exp(log_densities - log_scale)
        predicted = multiply_vector(belief, get_layer(self.transitions, layer - 1), action)
        prior = jnp.where(layer == 0, belief, predicted)
        joint = prior * jnp.where(
            layer == 0,
            multiply_vector(weights, self.first_emissions.mT),
            multiply_vector(weights, get_layer(self.emissions, layer - 1).mT, action),
        )
        total = joint.sum()
        posterior = jnp.where(total > TINY, joint / jnp.maximum(total, TINY), prior)
        log_likelihood = jnp.log(jnp.maximum(total, TINY)) + log_scale
        return jnp.where(is_valid, posterior, jnp.nan), jnp.where(is_valid, log_likelihood, jnp.nan)

    def filter(self, observations: Array, actions: Array) -> tuple[Array, Array]:
        """Filters n + 1 `observations` from the start of an episode, with the n `actions` between.

        A value that is out of range raises `ValueError`, or gives NaN if it is traced.

        Returns:
            The `[n + 1, S]` beliefs, and the log likelihood of the observations given the actions.
        """
        observations, actions = _to_array(observations), _to_array(actions)
        if actions.ndim != 1 or observations.shape[:1] != (len(actions) + 1,):
            raise ValueError(
                "filter takes one episode of n actions and n + 1 observations, but actions has "
                f"shape {list(actions.shape)} and observations has {list(observations.shape)}"
            )
        if self.horizon is not None and len(actions) > self.horizon:
            raise ValueError(f"actions has length {len(actions)}, but horizon is {self.horizon}")
        check_indices("actions", actions, self.num_actions)
        self._check_observation("observations", observations, batch_rank=1)

        def update_belief(belief: Array, inputs: tuple[Array, ...]) -> tuple[Array, Any]:
            posterior, log_likelihood = self.update(belief, *inputs)
            return posterior, (posterior, log_likelihood)

        previous_actions = jnp.append(0, jnp.asarray(actions, jnp.int32))
        inputs = previous_actions, observations, jnp.arange(len(observations))
        beliefs, log_likelihoods = jax.lax.scan(
            update_belief, jnp.asarray(self.start, float), inputs
        )[1]
        return beliefs, log_likelihoods.sum()


def get_effective_horizon(model: Model) -> float:
    """An upper bound on the total weight of an episode's rewards."""
    return model.horizon or 1 / (1 - model.discount)


def check_model(model: Any) -> None:
    """Refuses an object that is not a `Model`."""
    if not isinstance(model, Model):
        raise TypeError(f"model must be a pomdp.Model, not {type(model).__name__}; see make_model")


def check_return_is_finite(horizon: int | None, discount: float) -> None:
    """Refuses the undiscounted infinite horizon."""
    if horizon is None and discount == 1:
        raise ValueError(
            "discount is 1 and there is no horizon, so the return may diverge; "
            "pass horizon (--horizon), or a discount below 1 (--discount)"
        )


def check_finite_horizon(model: Model, caller: str) -> None:
    """Refuses a `model` without a horizon, on behalf of the function named `caller`."""
    if model.horizon is None:
        raise ValueError(
            f"{caller} needs a model with a horizon; pass horizon= to pomdp.read or "
            "pomdp.make_model, or use model.replace(horizon=...)"
        )
