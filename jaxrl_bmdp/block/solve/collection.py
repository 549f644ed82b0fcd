"""Plays batches of whole episodes into the buffer, under optimistic or fixed plans."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp.block.exploration import CheckedExploration
from jaxrl_bmdp.block.solve.buffer import ReplayBuffer
from jaxrl_bmdp.block.solve.estimation import (
    ModelEstimate,
)
from jaxrl_bmdp.core import rollout
from jaxrl_bmdp.core.measurement import ReturnStatistics
from jaxrl_bmdp.core.protocols import Environment, Policy
from jaxrl_bmdp.core.tabular import argmax_with_tolerance
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.representation.encoder import Encoder
from jaxrl_bmdp.representation.indexing import ABSENT, hash_integers

_EXPLORERS = 4
_JITTER_STEPS = 4.0
_TIE = 1e-4


class InverseSquareCounts(struct.PyTreeNode):
    """The default exploration rule of `solve`: a priority of 1 / (1 + n)² after n visits."""

    def compute_priorities(self, key: Array, visit_counts: Array) -> Array:
        return 1 / (1 + visit_counts) ** 2


class ExplorationPlan(struct.PyTreeNode):
    """C policies, each of which heads for an action of high priority.

    Attributes:
        priorities: `[H, K, A]` the value of trying each action.
        decay: `[K, A]` the weight of one more visit against those behind `priorities`.
        actions: `[H, K, C]` the best way to an action of a later layer.
        values: `[H, K, C]` the discounted priority that it reaches.
        frontier: The highest probability with which a policy reaches an untried action.
        is_valid: Whether the exploration rule gave finite, non-negative priorities.
    """

    priorities: Array
    decay: Array
    actions: Array
    values: Array
    frontier: Array
    is_valid: Array


@jit
def plan_exploration(
    key: Array,
    salt: Array,
    estimate: ModelEstimate,
    exploration: CheckedExploration,
    layer_priority: float,
) -> ExplorationPlan:
    """Plans toward the nearest actions of high priority, with a random choice among near ties."""
    model, pooled, is_layered = estimate.model, estimate.pooled_visits, estimate.is_layered[:, None]
    prioritize = jax.vmap(exploration.compute_priorities, in_axes=(None, 0))
    visits = jnp.vstack([pooled[None], estimate.layer_visits])
    priorities, is_valid = prioritize(derive_keys(key, ~salt), visits)
    # Shared dynamics are an assumption, so each layer is tried too, at a lower priority.
    shared = jnp.maximum(priorities[0], layer_priority * priorities[1:])
    priorities = jnp.where(is_layered, priorities[1:], shared)

    discount = 0.5 ** (1 / model.horizon)
    uniform = hash_integers(salt, *jnp.indices((model.num_codes, _EXPLORERS), sparse=True))
    jitter = discount ** (_JITTER_STEPS * jnp.float32(uniform) / 2.0**32)
    all_visits = estimate.visits

    def maximize(expected: Array, layer: Array) -> tuple[Array, tuple[Array, Array]]:
        """The last column is the probability of reaching an untried action."""
        is_untried = all_visits[layer, ..., None] == 0
        local = jnp.concatenate([priorities[layer, ..., None] * jitter[:, None], is_untried], -1)
        expected *= jnp.float32([discount] * _EXPLORERS + [1])
        values = jnp.maximum(expected, local * (estimate.weights[layer] > 0)).max(1)
        return values, (argmax_with_tolerance(expected, axis=1), expected.max(1))

    zeros = jnp.zeros((model.num_codes, _EXPLORERS + 1), jnp.float32)
    first, (actions, values) = model.iterate_backward(maximize, jnp.arange(model.horizon), zeros)
    frontier = 1 - jnp.dot(model.start, 1 - first[:, -1], precision="highest")
    decay = jnp.where(is_layered, 0, 1 / (1 + pooled))
    return ExplorationPlan(priorities, decay, actions, values, frontier, is_valid.all())


class Collection(struct.PyTreeNode):
    """What the episodes of a stage are added to.

    Attributes:
        returns: Those of the episodes that followed the policy.
        is_finite: `[H + 1]` whether the observations and rewards of each layer were finite.
    """

    buffer: ReplayBuffer
    returns: ReturnStatistics
    is_finite: Array

    def add_episodes(self, played: Trajectories, codes: Array | None = None) -> Collection:
        """Appends a batch to the buffer."""
        observations = played.observations.reshape(*played.observations.shape[:2], -1)
        is_finite = jnp.isfinite(observations).all((0, 2)) & self.is_finite
        is_finite &= jnp.append(jnp.isfinite(played.rewards).all(0), True)
        return self.replace(buffer=self.buffer.append(played, codes), is_finite=is_finite)


def _repeat_batches(
    key: Array,
    collection: Collection,
    batch_count: Array,
    play_batch: Callable[[Array, Array], tuple[Trajectories, Array | None, Array, Array]],
) -> Collection:
    """`play_batch` maps a key and the episode count to episodes, codes, returns and a mask."""

    def add_batch(_: Array, collection: Collection) -> Collection:
        count = collection.buffer.count
        played, codes, returns, mask = play_batch(derive_keys(key, count), count)
        collection = collection.add_episodes(played, codes)
        return collection.replace(returns=collection.returns.add_returns(returns, mask))

    return jax.lax.fori_loop(0, batch_count, add_batch, collection)


@jit(static_argnames="batch_size", donate_argnames="collection")
def play_policy(
    key: Array,
    env: Environment,
    collection: Collection,
    policy: Policy,
    batch_count: Array,
    batch_size: int,
) -> Collection:
    """Adds `batch_count` batches that follow `policy`, and have no codes yet."""

    def play_batch(key: Array, _: Array) -> tuple[Trajectories, None, Array, Array]:
        first = rollout.start_episodes(key, env, batch_size)
        last, steps = rollout.play_episodes(env, policy, first, rollout.record_step)
        return rollout.stack_steps(steps, last), None, last.total, jnp.bool(True)

    return _repeat_batches(key, collection, batch_count, play_batch)


def _spread_over_ties(key: Array, layer: Array, codes: Array, scores: Array) -> Array:
    """`[B]` best actions for `[B, A]` scores. Episodes in one code take tied actions in turn."""
    draws = jax.random.bits(make_philox_key(key, ~layer), (len(codes) + 1,), jnp.uint32)
    ranks = ((codes == codes[:, None]) & (draws[1:] < draws[1:, None])).sum(1, dtype=jnp.int32)
    tied = scores >= scores.max(1, keepdims=True) * (1 - _TIE)
    offsets = jnp.int32(hash_integers(draws[0], codes) >> 8)
    chosen = (ranks + offsets) % tied.sum(1, dtype=jnp.int32)
    return (jnp.cumsum(tied, axis=1) <= chosen[:, None]).sum(1, dtype=jnp.int32)


@jit(static_argnames="batch_size", donate_argnames="collection")
def play_plans(
    key: Array,
    env: Environment,
    collection: Collection,
    encoder: Encoder,
    plan: ExplorationPlan,
    fixed_plans: Array,
    planned_fraction: Array,
    batch_count: Array,
    batch_size: int,
) -> Collection:
    """Adds `batch_count` batches that follow `plan`, or the tables of `fixed_plans`.

    Args:
        fixed_plans: `[P, H, K]` tables of actions, of which the first is the policy.
        planned_fraction: The fraction of episodes that follow them. At 1, all follow the policy.
    """
    assign: Callable[..., Array] = jax.vmap(encoder.assign_code, in_axes=(0, None, 0))
    explorers, is_test = jnp.arange(batch_size) % _EXPLORERS, planned_fraction == 1

    def play_batch(key: Array, count: Array) -> tuple[Trajectories, Array | None, Array, Array]:
        # The episodes that follow fixed plans rotate, so that even and odd ones stay alike.
        ranks = (jnp.arange(batch_size) + count // batch_size) % batch_size
        is_planned = ranks < planned_fraction * batch_size
        choices = jnp.where(is_test, 0, ranks % len(fixed_plans))

        def advance(carry: tuple, _: None) -> tuple[tuple, tuple[Trajectories, Array]]:
            episodes, previous, visits = carry
            layer, codes = episodes.layer, assign(episodes.obs, episodes.layer, previous)
            # The visits of this batch lower the priorities at once, so an action is not repeated.
            local = plan.priorities[layer, codes] / (1 + visits[codes] * plan.decay[codes]) ** 2
            index = (layer, codes, explorers)
            tried = _spread_over_ties(key, layer, codes, local)
            actions = jnp.where(local.max(1) >= plan.values[index], tried, plan.actions[index])
            is_fixed = is_planned & ((codes != ABSENT) | is_test)
            actions = jnp.where(is_fixed, fixed_plans[choices, layer, codes], actions)
            after = rollout.step_episodes(env, episodes, actions)
            is_visit = (codes != ABSENT) & episodes.is_running
            visits = visits.at[codes, actions].add(jnp.float32(is_visit))
            record = rollout.record_step(episodes, actions, after)
            return (after, (codes, actions), visits), (record, codes)

        zeros = jnp.zeros(batch_size, jnp.int32)
        first = rollout.start_episodes(key, env, batch_size)
        carry = (first, (zeros, zeros), jnp.zeros_like(plan.decay))
        (last, previous, _), (steps, codes) = jax.lax.scan(advance, carry, length=env.horizon)
        # An exact encoder assigns its codes when the steps are counted.
        labels = None
        if encoder.codebook is not None:
            labels = jnp.column_stack([codes.T, assign(last.obs, last.layer, previous)])
        return rollout.stack_steps(steps, last), labels, last.total, is_planned & (choices == 0)

    return _repeat_batches(key, collection, batch_count, play_batch)
