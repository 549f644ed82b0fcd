"""The start of every data set: roll in with a cover, then take a uniform action."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp.block.exploration import CheckedExploration
from jaxrl_bmdp.core import rollout
from jaxrl_bmdp.core.policies import RollIn
from jaxrl_bmdp.core.protocols import Cover, Environment
from jaxrl_bmdp.core.status import Code, Status
from jaxrl_bmdp.representation.datasets import Dataset

_GOLDEN_RATIO_FRACTION = np.uint32(0x9E3779B9)


def get_running_mask(episodes: rollout.Episodes) -> Array | None:
    """`episodes.is_running`, or None if the environment cannot end an episode."""
    can_end = episodes.terminated is not None or episodes.truncated is not None
    return episodes.is_running if can_end else None


def stack_running_masks(earlier: rollout.Episodes, later: rollout.Episodes) -> Array | None:
    """`Dataset.is_running` for the same episodes at two layers."""
    mask = get_running_mask(earlier)
    return None if mask is None else jnp.stack([mask, mask & later.is_running])


class TransitionBatch(struct.PyTreeNode):
    """n episodes of unif(Ψ) ∘ₜ unif(A), or with the roll-in distribution of an `Exploration`.

    Attributes:
        roll_in: `[n]` the index of the cover policy that each followed.
        actions: `[n]` the action at layer t.
        roll_out: `[n]` a uniform index of the policy that continues from layer t + 1.
        before: The episodes at layer t.
        after: The episodes at layer t + 1.
        has_valid_priorities: False if the exploration rule gave a negative or non-finite value.
    """

    roll_in: Array
    actions: Array
    roll_out: Array
    before: rollout.Episodes
    after: rollout.Episodes
    has_valid_priorities: Array

    def make_dataset(self, num_actions: int, num_codes: int) -> Dataset:
        """The data set of these one-step transitions, labelled by action."""
        views = jnp.stack([self.before.obs, self.after.obs])
        probabilities = jnp.full(num_actions, 1 / num_actions, jnp.float32)
        data = Dataset(views, self.actions, probabilities, num_codes)
        return data.exclude_ended(stack_running_masks(self.before, self.after))

    def flag_failures(self, status: Status) -> Status:
        """Records non-finite data from the environment, and invalid priorities."""
        layer = self.before.layer
        status = status.flag_not_finite(layer, self.before.obs, self.after.total)
        return status.flag(~self.has_valid_priorities, Code.INVALID_PRIORITIES, layer)


def _sample_in_proportion(priorities: Array, shifts: Array, cycles: Array) -> Array:
    """Inverts the cumulative priorities at a randomly shifted low-discrepancy sequence.

    Priorities that are all zero state no preference, and give uniform indices.
    """
    weights = jnp.where(priorities.any(), priorities / priorities.max(), 1)
    cumulative = jnp.cumsum(weights)
    points = (shifts + cycles.astype(jnp.uint32) * _GOLDEN_RATIO_FRACTION) >> 9
    positions = points.astype(jnp.float32) * 2.0**-23 * cumulative[-1]
    return jnp.searchsorted(cumulative, positions, side="right").astype(jnp.int32)


def collect_transitions(
    key: Array,
    env: Environment,
    cover: Cover,
    layer: Array,
    size: int,
    *,
    num_rollouts: int = 1,
    exploration: CheckedExploration | None = None,
    visit_counts: Array | None = None,
) -> TransitionBatch:
    """Starts `size` episodes, and runs them up to and including the action at `layer`.

    The roll-in, the action and the roll-out index are independent in each episode, and stratified
    over the batch to reduce variance.

    Args:
        visit_counts: `[S]` the input of `exploration`; zeros by default.
    """
    num_labels, num_policies = env.num_actions * num_rollouts, cover.num_states
    offset_key = make_philox_key(key, 0)
    offset = jax.random.randint(offset_key, (), 0, num_labels * num_policies, jnp.int32)
    cycles, labels = jnp.divmod(offset + jnp.arange(size, dtype=jnp.int32), num_labels)
    roll_out, actions = jnp.divmod(labels, env.num_actions)
    roll_in, is_valid = (cycles + labels) % num_policies, jnp.ones((), bool)
    if exploration is not None:
        counts = jnp.zeros(num_policies, jnp.float32) if visit_counts is None else visit_counts
        priorities, is_valid = exploration.compute_priorities(derive_keys(key, 3), counts)
        shifts = jax.random.bits(make_philox_key(key, 4), (num_labels,), jnp.uint32)
        roll_in = _sample_in_proportion(priorities, shifts[labels], cycles)

    policy = RollIn(cover, layer)
    memory = jax.vmap(policy.init_for_index)(derive_keys(key, 1, (size,)), roll_in)
    before = rollout.start_episodes(derive_keys(key, 2), env, size)
    before, _ = rollout.advance_episodes(env, policy, before, until=layer, memory=memory)
    after = rollout.step_episodes(env, before, actions)
    return TransitionBatch(roll_in, actions, roll_out, before, after, is_valid)
