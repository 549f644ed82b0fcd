"""Algorithm 2 of the MusIK paper: inverse kinematics for dynamic programming."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp._utils.trees import set_entry, take
from jaxrl_bmdp.block.collection import stack_running_masks
from jaxrl_bmdp.block.cover_learner import CoverLearner, CoverState
from jaxrl_bmdp.block.covers import GoalConditionedPolicy
from jaxrl_bmdp.block.estimators import assign_targets, compute_surprisal
from jaxrl_bmdp.core import rollout
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.representation.datasets import Dataset


def run_ikdp(learner: CoverLearner, state: CoverState, env: Environment, goal: Array) -> CoverState:
    """Learns the cover of layer `goal`, from those of the layers before it."""
    return jax.lax.fori_loop(
        0, goal, lambda index, state: ikdp_step(learner, state, env, goal - 1 - index, goal), state
    )


@jit
def ikdp_step(
    learner: CoverLearner, state: CoverState, env: Environment, layer: ArrayLike, goal: ArrayLike
) -> CoverState:
    """Extends the partial policies that target layer `goal` (h) back to `layer` (t).

    One compiled program serves every t and h. For each `goal` from 1 up, call it with `layer`
    from `goal - 1` down to 0. `learner` is a `MusIK`, and its `init` gives the first `state`.
    """
    layer, goal = jnp.asarray(layer, jnp.int32), jnp.asarray(goal, jnp.int32)
    collect_key, fit_key = derive_keys(state.key, state.episodes, (2,))
    cover, num_states, num_actions = state.cover, learner.num_states, env.num_actions

    # Lines 2 to 6: roll in, act uniformly, and roll out with a uniformly drawn partial policy.
    # The paper omits the base case. At t = h - 1 there is one such policy, the empty one.
    num_indices = jnp.where(layer + 1 == goal, 1, num_states)
    batch = learner.collect_batch(collect_key, state, env, layer)
    indices = batch.roll_out % num_indices
    partial = GoalConditionedPolicy(cover, goal, indices[0])
    final, _ = rollout.advance_episodes(env, partial, batch.after, until=goal, memory=indices)

    # Lines 7 and 8: predict the pair (action, index) from both observations, and take the argmax.
    is_possible = jnp.arange(num_states * num_actions) < num_indices * num_actions
    data = Dataset(
        views=jnp.stack([batch.before.obs, final.obs]),
        labels=indices * num_actions + batch.actions,
        label_probabilities=is_possible / is_possible.sum(dtype=jnp.float32),
        num_codes=num_states,
    ).exclude_ended(stack_running_masks(batch.before, final))
    previous, has_rollout = state.get_previous_decoders(layer, goal), num_indices > 1
    on_target = jax.vmap(take(previous, 1))(final.obs)[:, None] == state.targets
    fit = learner.function_class.fit_kinematics(fit_key, data, previous, on_target & has_rollout)

    # Line 9: policy i takes the selected action, then follows the selected partial policy.
    offsets = has_rollout * jnp.nan_to_num(state.surprisal[indices], neginf=0)
    surprisal = compute_surprisal(fit.search.codes[1], num_states, offsets)
    targets = assign_targets(surprisal)
    policies = set_entry(cover.layer_policies, (goal, layer), fit.policy.reindex_targets(targets))
    state = state.replace(
        cover=cover.replace(layer_policies=policies), targets=targets, surprisal=surprisal[targets]
    )
    return state.record_fit(batch, final.obs, fit, goal, learner.thresholds)
