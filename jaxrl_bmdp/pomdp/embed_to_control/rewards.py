"""The rewards of the models in the search: a known function of the observation, or unknown."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.core.protocols import Policy, PyTree
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.pomdp.embed_to_control.search import SearchSpace
from jaxrl_bmdp.pomdp.measurement import RewardScale
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.probability import einsum

type RewardFunction = Callable[[Array], Array]

# A reward starts the search at the sigmoid of this, 5%, of the distance to its limit.
_INITIAL_LOGIT = -3.0


def compute_rewards(reward: RewardFunction, obs: Array, spec: jax.ShapeDtypeStruct) -> Array:
    """`[...]` the `reward` of `[..., D]` flattened observations, whose type in `env` is `spec`."""
    rewards = jax.vmap(reward)(obs.reshape(-1, *spec.shape).astype(spec.dtype))
    return rewards.reshape(obs.shape[:-1]).astype(jnp.float32)


def relabel_rewards(
    episodes: Trajectories, reward: RewardFunction | None, spec: jax.ShapeDtypeStruct
) -> Trajectories:
    """If `reward` is given, the reward of an action becomes that of the next observation."""
    if reward is None:
        return episodes
    rewards = compute_rewards(reward, episodes.observations[:, 1:], spec)
    return episodes.replace(rewards=jnp.where(episodes.is_played, rewards, 0))


def choose_origin(data: Trajectories, window_count: int) -> Array:
    """The reward from which all are measured, so that a constant offset changes nothing.

    It is the median of the first iteration. If episodes can end, it is the 0 that follows the end.
    """
    if data.terminated is not None:
        return jnp.zeros((), jnp.float32)
    rewards = data.rewards[:window_count].ravel()
    return jnp.sort(rewards)[len(rewards) // 2]


def measure_rewards(
    key: Array, data: Trajectories, size: Array, sample_size: int, policy: Policy, num_actions: int
) -> RewardScale:
    """The scale of the first `size` episodes, without the penalties that `policy` avoids.

    The policy's steps are those of the last `sample_size` episodes, until an action differs from
    its own.
    """
    rows = jnp.maximum(size - 1 - jnp.arange(sample_size), 0)

    def match_actions(episode: Trajectories) -> Array:
        def match_action(carry: tuple[PyTree, Array], layer: Array) -> tuple[tuple, Array]:
            action, memory = policy.act(key, carry[0], episode.observations[layer], layer)
            is_match = carry[1] & (action == episode.actions[layer])
            return (memory, is_match), is_match

        initial = policy.init(key), jnp.bool(True)
        return jax.lax.scan(match_action, initial, jnp.arange(len(episode.actions)))[1]

    is_match = jax.vmap(match_actions)(take(data, rows))
    is_on_policy = jnp.zeros(data.actions.shape, bool).at[rows].set(is_match)
    return RewardScale.create(data, size, is_on_policy, num_actions)


def sum_discounts(model: Model) -> float:
    """The return of a constant reward of 1."""
    return sum(model.discount**layer for layer in range(model.horizon))


def add_known_rewards(space: SearchSpace, symbol_rewards: Array) -> SearchSpace:
    """Gives each model of `space` the expected `[O]` `symbol_rewards` of the next observation."""

    def set_rewards(model: Model) -> Model:
        tables = model.transitions, model.emissions, symbol_rewards.astype(float)
        return model.replace(rewards=einsum("hast,hato,o->has", *tables))

    def build_model(offsets: PyTree, step_size: Array) -> tuple[Model, Array | None]:
        model, psi = space.build_model(offsets, step_size)
        return set_rewards(model), psi

    return SearchSpace(set_rewards(space.fitted), space.initial_offsets, build_model)


def add_reward_offsets(space: SearchSpace, limit: Array) -> SearchSpace:
    """Extends `space` by rewards that range from the fitted ones up to the `[S]` `limit`."""

    def build_model(offsets: PyTree, step_size: Array) -> tuple[Model, Array | None]:
        model, psi = space.build_model(offsets[0], step_size)
        weights = step_size * jax.nn.sigmoid(offsets[1] + _INITIAL_LOGIT)
        return model.replace(rewards=model.rewards + weights * (limit - model.rewards)), psi

    offsets = space.initial_offsets, jnp.zeros_like(space.fitted.rewards)
    return SearchSpace(space.fitted, offsets, build_model)
