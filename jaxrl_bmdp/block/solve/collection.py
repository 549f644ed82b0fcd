"""Collects batches of whole episodes under optimistic policies."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp.block.exploration import CheckedExploration
from jaxrl_bmdp.block.solve.counts import ModelEstimate
from jaxrl_bmdp.core import rollout
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.tabular import argmax_with_tolerance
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


def plan_exploration(
    key: Array, estimate: ModelEstimate, exploration: CheckedExploration, layer_priority: float
) -> ExplorationPlan:
    """Plans toward the nearest actions of high priority, with a random choice among near ties."""
    model, pooled = estimate.model, estimate.layer_visits.sum(0)
    rule_key, noise_key = derive_keys(key, 0, (2,))
    prioritize = jax.vmap(exploration.compute_priorities, in_axes=(None, 0))
    priorities, is_valid = prioritize(rule_key, jnp.vstack([pooled[None], estimate.layer_visits]))
    # Shared dynamics are an assumption, so each layer is tried too, at a lower priority.
    shared = jnp.maximum(priorities[0], layer_priority * priorities[1:])
    priorities = jnp.where(estimate.is_layered[:, None], priorities[1:], shared)

    discount = 0.5 ** (1 / model.horizon)
    salt = jax.random.bits(noise_key, dtype=jnp.uint32)
    uniform = hash_integers(salt, *jnp.indices((model.num_codes, _EXPLORERS), sparse=True))
    jitter = discount ** (_JITTER_STEPS * jnp.float32(uniform) / 2.0**32)

    def maximize(expected: Array, priority: Array) -> tuple[Array, tuple[Array, Array]]:
        onward = discount * expected.max(1)
        values = jnp.maximum(onward, priority[:, None] * jitter)
        return values, (argmax_with_tolerance(expected, axis=1), onward)

    zeros = jnp.zeros((model.num_codes, _EXPLORERS), jnp.float32)
    actions, values = model.iterate_backward(maximize, priorities.max(2), zeros)[1]
    decay = jnp.where(estimate.is_layered[:, None], 0, 1 / (1 + pooled))
    frontier = estimate.compute_frontier()
    return ExplorationPlan(priorities, decay, actions, values, frontier, is_valid.all())


def _spread_over_ties(key: Array, codes: Array, scores: Array) -> Array:
    """`[B]` best actions for `[B, A]` scores. Episodes in one code take tied actions in turn."""
    draws = jax.random.bits(make_philox_key(key), (len(codes) + 1,), jnp.uint32)
    ranks = ((codes == codes[:, None]) & (draws[1:] < draws[1:, None])).sum(1, dtype=jnp.int32)
    tied = scores >= scores.max(1, keepdims=True) * (1 - _TIE)
    offsets = jnp.int32(hash_integers(draws[0], codes) >> 8)
    chosen = (ranks + offsets) % tied.sum(1, dtype=jnp.int32)
    return (jnp.cumsum(tied, axis=1) <= chosen[:, None]).sum(1, dtype=jnp.int32)


def collect_batch(
    key: Array,
    env: Environment,
    encoder: Encoder,
    plan: ExplorationPlan,
    fixed_plans: Array,
    choices: Array,
) -> tuple[rollout.Trajectories, Array]:
    """Plays B episodes, and returns them with their `[B, H + 1]` codes.

    Args:
        fixed_plans: `[P, H, K]` tables of actions.
        choices: `[B]` the table that each episode follows, or `ABSENT` to follow `plan`.
    """
    episode_key, action_key = derive_keys(key, 0, (2,))
    explorers = jnp.arange(len(choices)) % _EXPLORERS
    assign: Callable[..., Array] = jax.vmap(encoder.assign_code, in_axes=(0, None, 0))

    def advance(carry: tuple, step_key: Array) -> tuple[tuple, tuple[Array, ...]]:
        episodes, previous, visits = carry
        layer, codes = episodes.layer, assign(episodes.obs, episodes.layer, previous)
        # The visits of this batch lower the priorities at once, so an action is not repeated.
        local = plan.priorities[layer, codes] / (1 + visits[codes] * plan.decay[codes]) ** 2
        where = (layer, codes, explorers)
        explores = local.max(1) >= plan.values[where]
        actions = jnp.where(
            explores, _spread_over_ties(step_key, codes, local), plan.actions[where]
        )
        is_fixed = (choices != ABSENT) & (codes != ABSENT)
        actions = jnp.where(is_fixed, fixed_plans[choices, layer, codes], actions)
        after = rollout.step_episodes(env, episodes, actions)
        visits = visits.at[codes, actions].add(jnp.float32(codes != ABSENT))
        return (after, (codes, actions), visits), (episodes.obs, codes, actions, after.reward)

    zeros = jnp.zeros(len(choices), jnp.int32)
    first = rollout.start_episodes(episode_key, env, len(choices))
    carry = (first, (zeros, zeros), jnp.zeros_like(plan.decay))
    keys = derive_keys(action_key, 0, (env.horizon,))
    (last, previous, _), records = jax.lax.scan(advance, carry, keys)
    obs, codes, actions, rewards = (jnp.swapaxes(record, 0, 1) for record in records)
    obs = jnp.concatenate([obs, last.obs[:, None]], axis=1)
    codes = jnp.column_stack([codes, assign(last.obs, last.layer, previous)])
    return rollout.Trajectories(obs, actions, rewards), codes
