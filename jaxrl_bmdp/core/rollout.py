"""Batched rollouts.

`start_episodes`, `step_episodes` and `advance_episodes` move a batch of episodes forward. Learners
combine them with traced layer indices, so that one compiled program serves every layer and nothing
unused is simulated or stored. `rollout` and `evaluate` are built from the same functions.
"""

import functools
import operator
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp.core.memory import check_memory, count_words
from jaxrl_bmdp.core.protocols import END_PREDICATES, Environment, Policy, PyTree, get_discount
from jaxrl_bmdp.core.sharding import shard_episodes
from jaxrl_bmdp.core.status import Code, Status
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.core.validation import (
    check_env,
    check_key,
    check_policy,
    check_size,
    get_observation_spec,
)
from jaxrl_bmdp.io.tags import stored

_EVALUATION_BATCH_SIZE = 1024


@stored("core.episodes")
class Episodes(struct.PyTreeNode):
    """A batch of B episodes in progress, all at the same layer.

    Attributes:
        key: The batch's source of randomness. Each layer derives its own keys from it.
        layer: The number of actions taken so far.
        obs: `[B, ...]` the current observations.
        state: The environment's states, which learners must not read.
        reward: `[B]` the latest reward.
        total: `[B]` the return so far, with the reward of step t weighted by `discount**t`.
        terminated: `[B]` whether the episode has terminated, if `env` has `is_terminal`.
        truncated: `[B]` the same for `is_truncated`.
    """

    key: Array
    layer: Array
    obs: Array
    state: PyTree
    reward: Array
    total: Array
    terminated: Array | None = None
    truncated: Array | None = None

    @property
    def size(self) -> int:
        return self.reward.shape[0]

    @property
    def is_running(self) -> Array:
        """`[B]` whether the next step is part of the episode, and not padding."""
        flags = [flag for flag in (self.terminated, self.truncated) if flag is not None]
        return ~functools.reduce(operator.or_, flags, jnp.zeros(self.size, bool))


@stored("core.evaluation")
class Evaluation(struct.PyTreeNode):
    """The mean return over fresh episodes, and its standard error."""

    mean_return: Array
    standard_error: Array


_RESET, _STEP, _INIT, _ACT = range(4)


def _derive_episode_keys(key: Array, layer: ArrayLike, stream: int, size: int) -> Array:
    """One key per episode, distinct for each layer and stream."""
    return shard_episodes(derive_keys(key, 4 * layer + stream, (size,)))


def _get_end_flags(env: Environment, state: PyTree) -> list[Array | None]:
    """`Episodes.terminated` and `Episodes.truncated` for a batch of states."""
    predicates = (getattr(env, name, None) for name in END_PREDICATES)
    return [predicate and jax.vmap(predicate)(state).astype(bool) for predicate in predicates]


def start_episodes(key: Array, env: Environment, size: int) -> Episodes:
    """Starts `size` episodes. A learner adds `size` to its count for every call."""
    obs, state = jax.vmap(env.reset)(_derive_episode_keys(key, 0, _RESET, size))
    zeros = jnp.zeros(size, jnp.float32)
    return Episodes(
        key, jnp.zeros((), jnp.int32), obs, state, zeros, zeros, *_get_end_flags(env, state)
    )


def step_episodes(env: Environment, episodes: Episodes, actions: Array) -> Episodes:
    """Takes the `[B]` given actions. An episode that has ended stays as it is, with reward 0."""
    keys = _derive_episode_keys(episodes.key, episodes.layer, _STEP, episodes.size)
    obs, state, reward = jax.vmap(env.step)(keys, episodes.state, actions.astype(jnp.int32))
    reward = reward.astype(jnp.float32)
    if episodes.terminated is not None or episodes.truncated is not None:
        padding = (episodes.obs, episodes.state, jnp.zeros_like(reward))
        select = jax.vmap(optax.tree.where)
        obs, state, reward = select(episodes.is_running, (obs, state, reward), padding)
    weight = jnp.asarray(get_discount(env), jnp.float32) ** episodes.layer.astype(jnp.float32)
    total = episodes.total + weight * reward
    return Episodes(
        episodes.key, episodes.layer + 1, obs, state, reward, total, *_get_end_flags(env, state)
    )


def init_policy_memory(policy: Policy, episodes: Episodes) -> PyTree:
    """The policy's fresh memory for each episode, when it takes over at the current layer."""
    return jax.vmap(policy.init)(
        _derive_episode_keys(episodes.key, episodes.layer, _INIT, episodes.size)
    )


def select_actions(policy: Policy, episodes: Episodes, memory: PyTree) -> tuple[Array, PyTree]:
    """The policy's `[B]` actions at the current layer, and its next memory."""
    keys = _derive_episode_keys(episodes.key, episodes.layer, _ACT, episodes.size)
    act_all = jax.vmap(policy.act, in_axes=(0, 0, 0, None))
    actions, memory = act_all(keys, memory, episodes.obs, episodes.layer)
    message = f"policy.act must return a scalar action, but its shape is {actions.shape[1:]}"
    chex.assert_rank(actions, 1, custom_message=message, exception_type=ValueError)
    return actions.astype(jnp.int32), memory


def _is_valid_action(env: Environment, actions: Array) -> Array:
    return (actions >= 0) & (actions < env.num_actions)


def _step_policy(
    env: Environment, policy: Policy, episodes: Episodes, memory: PyTree
) -> tuple[Episodes, PyTree, Array]:
    """Takes the policy's actions. One out of range never reaches `env`, and has a NaN reward."""
    actions, memory = select_actions(policy, episodes, memory)
    is_valid = _is_valid_action(env, actions)
    after = step_episodes(env, episodes, jnp.where(is_valid, actions, 0))
    reward, total = (jnp.where(is_valid, value, jnp.nan) for value in (after.reward, after.total))
    return after.replace(reward=reward, total=total), memory, actions


def advance_episodes(
    env: Environment, policy: Policy, episodes: Episodes, *, until: ArrayLike, memory: PyTree = None
) -> tuple[Episodes, PyTree]:
    """Follows `policy` up to layer `until`, which may be traced.

    Args:
        memory: The policy's memory for each episode. By default its `init` gives it.

    Returns:
        The episodes at layer `until`, and the policy's memory there.
    """

    def step(carry: tuple[Episodes, PyTree]) -> tuple[Episodes, PyTree]:
        return _step_policy(env, policy, *carry)[:2]

    if memory is None:
        memory = init_policy_memory(policy, episodes)
    return jax.lax.while_loop(lambda carry: carry[0].layer < until, step, (episodes, memory))


def play_episodes[T](
    env: Environment,
    policy: Policy,
    episodes: Episodes,
    record: Callable[[Episodes, Array, Episodes], T],
    *,
    memory: PyTree = None,
) -> tuple[Episodes, T]:
    """Follows `policy` from the start to the horizon, keeping only what `record` selects.

    Args:
        record: Maps the episodes before a step, the actions and the episodes after it to a pytree.

    Returns:
        The finished episodes, and the records stacked by layer.
    """

    def step(carry: tuple[Episodes, PyTree], _: None) -> tuple[tuple[Episodes, PyTree], T]:
        after, memory, actions = _step_policy(env, policy, *carry)
        return (after, memory), record(carry[0], actions, after)

    if memory is None:
        memory = init_policy_memory(policy, episodes)
    (episodes, _), records = jax.lax.scan(step, (episodes, memory), length=env.horizon)
    return episodes, records


def record_step(before: Episodes, actions: Array, after: Episodes) -> Trajectories:
    """One step of a batch, for `stack_steps`."""
    lengths = None if before.truncated is None else jnp.int32(before.is_running)
    return Trajectories(before.obs, actions, after.reward, after.terminated, lengths=lengths)


def stack_steps(steps: Trajectories, last: Episodes) -> Trajectories:
    """Whole episodes, from the results of `record_step` stacked by layer."""
    steps = jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), steps)
    return steps.replace(
        observations=jnp.concatenate([steps.observations, last.obs[:, None]], axis=1),
        lengths=None if steps.lengths is None else steps.lengths.sum(1, dtype=jnp.int32),
    )


def rollout(key: Array, env: Environment, policy: Policy, *, episodes: int) -> Trajectories:
    """Plays `episodes` whole episodes at once, and returns all that a learner could see.

    >>> import jaxrl_bmdp as jb
    >>> env = jb.envs.comb_lock(jax.random.key(0), horizon=4)
    >>> jb.rollout(jax.random.key(1), env, jb.Uniform(10), episodes=5).observations.shape
    (5, 5, 8)
    """
    env, episodes = check_env(env), check_size("episodes", episodes)
    key, policy = check_key(key), check_policy(policy, env)
    word_count = episodes * (env.horizon + 1) * (count_words(get_observation_spec(env)) + 2)
    advice = "lower episodes, or use evaluate, which keeps no trajectories"
    check_memory(2 * word_count, advice, key, env, policy)
    trajectories, status = _sample_trajectories(key, env, policy, episodes)
    status.raise_on_bad_input()
    return trajectories


@jit(static_argnums=3)
def _sample_trajectories(
    key: Array, env: Environment, policy: Policy, size: int
) -> tuple[Trajectories, Status]:
    last, steps = play_episodes(env, policy, start_episodes(key, env, size), record_step)
    is_valid = _is_valid_action(env, steps.actions).all(axis=1)
    status = Status.healthy().flag(~is_valid.all(), Code.INVALID_ACTION, jnp.argmin(is_valid))
    return stack_steps(steps, last), status


def evaluate(key: Array, env: Environment, policy: Policy, *, episodes: int = 1000) -> Evaluation:
    """Estimates the value of `policy` from `episodes` fresh episodes, played in batches.

    If `env` has a `discount`, the value is discounted. An action out of range raises `ValueError`,
    or under `jit` and `vmap` makes the value NaN.

    >>> import jaxrl_bmdp as jb
    >>> env = jb.envs.comb_lock(jax.random.key(0), horizon=4)
    >>> bool(jb.evaluate(jax.random.key(1), env, jb.Uniform(10)).mean_return < 0.1)
    True
    """
    env, episodes = check_env(env), check_size("episodes", episodes)
    key, policy = check_key(key), check_policy(policy, env)
    check_memory(2 * episodes, "lower episodes", key, env, policy)
    evaluation, status = _estimate_value(key, env, policy, episodes)
    status.raise_on_bad_input()
    return evaluation


@jit(static_argnums=3)
def _estimate_value(
    key: Array, env: Environment, policy: Policy, size: int
) -> tuple[Evaluation, Status]:
    def check_step(before: Episodes, actions: Array, after: Episodes) -> Array:
        is_finite = jnp.isfinite(before.obs).all() & jnp.isfinite(after.reward).all()
        return jnp.stack([_is_valid_action(env, actions).all(), is_finite])

    def play_batch(key: Array, size: int) -> tuple[Array, Array]:
        last, passed = play_episodes(env, policy, start_episodes(key, env, size), check_step)
        return last.total, passed

    # A batch size that divides `size` needs one compiled loop. Any other needs a second one.
    sizes = range(min(size, _EVALUATION_BATCH_SIZE), min(size, _EVALUATION_BATCH_SIZE) // 4, -1)
    batch_size = next((each for each in sizes if size % each == 0), _EVALUATION_BATCH_SIZE)
    keys = derive_keys(key, 0, (size // batch_size + 1,))
    returns, passed = jax.lax.map(lambda key: play_batch(key, batch_size), keys[1:])
    returns, passed = returns.ravel(), passed.all(axis=0)
    if size % batch_size:
        last_returns, last_passed = play_batch(keys[0], size % batch_size)
        returns, passed = jnp.concatenate([returns, last_returns]), passed & last_passed
    layer = jnp.argmin(passed.all(axis=1))
    status = Status.healthy().flag(~passed[layer, 0], Code.INVALID_ACTION, layer)
    status = status.flag(~passed[layer, 1], Code.NOT_FINITE, layer)
    standard_error = returns.std(ddof=min(1, size - 1)) / size**0.5
    # The second term cancels the rounding error of the first, so equal returns give their value.
    mean = returns.mean() + (returns - returns.mean()).mean()
    return Evaluation(mean, standard_error), status
