"""Algorithms 6 and 7 of the MusIK paper: the tabular variant, which needs no decoder."""

from typing import Unpack

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp._utils.trees import set_entry
from jaxrl_bmdp.block.collection import collect_transitions, stack_running_masks
from jaxrl_bmdp.block.covers import BackwardCover, GoalConditionedPolicy
from jaxrl_bmdp.block.diagnostics import LayerEvidence, is_undersampled
from jaxrl_bmdp.block.estimators import estimate_arrival_probabilities
from jaxrl_bmdp.block.exploration import CheckedExploration, Exploration, check_exploration
from jaxrl_bmdp.block.layer_policies import TabularLayerPolicy
from jaxrl_bmdp.block.learner import check_dataset_memory, check_samples, check_thresholds
from jaxrl_bmdp.block.thresholds import Thresholds
from jaxrl_bmdp.core import driver, rollout
from jaxrl_bmdp.core.driver import RunOptions
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.results import CoverResult, State
from jaxrl_bmdp.core.status import Code
from jaxrl_bmdp.core.tabular import argmax_with_tolerance
from jaxrl_bmdp.core.validation import check_env, check_size, get_observation_spec
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.datasets import mask_ended
from jaxrl_bmdp.representation.decoder import IdentityDecoder
from jaxrl_bmdp.representation.evidence import compute_log_bayes_factor, count_occurrences


def check_tabular(env: Environment, alternative: str) -> None:
    """Raises an error that names the learner `alternative`, unless observations are one integer."""
    spec = get_observation_spec(env)
    if spec.size != 1 or not jnp.issubdtype(spec.dtype, jnp.integer):
        raise ValueError(
            f"env must give one integer as obs, but gives {spec.dtype}{list(spec.shape)}; "
            f"use {alternative}, or envs.tabular(env) for a built-in environment"
        )


@stored("block.tabular_cover_state")
class TabularCoverState(State):
    """The state of `MusIKTab`. Its fields are those of `CoverState`."""

    cover: BackwardCover
    evidence: LayerEvidence
    visit_counts: Array


@stored("block.musik_tab")
class MusIKTab(struct.PyTreeNode):
    """`musik_tab` as an `init`/`step` pair. Each `step` is one call of IKDP.Tab."""

    num_states: int = struct.field(pytree_node=False)
    samples: int = struct.field(pytree_node=False)
    exploration: Exploration | CheckedExploration | None = None
    thresholds: Thresholds = struct.field(pytree_node=False, default=Thresholds())

    def num_steps(self, env: Environment) -> int:
        return env.horizon - 1

    @jit
    def init(self, key: Array, env: Environment) -> TabularCoverState:
        horizon, size = env.horizon, self.num_states
        check_dataset_memory(size * self.samples, env, size, key, env, self)
        labels = jnp.zeros((horizon, horizon, size, size), jnp.int32)
        policies = TabularLayerPolicy(IdentityDecoder(), labels)
        return TabularCoverState.first(
            key,
            cover=BackwardCover(policies, horizon, size, env.num_actions),
            evidence=LayerEvidence.create(horizon),
            visit_counts=jnp.zeros((horizon, size), jnp.float32),
        )

    def _extend_policies(
        self, state: TabularCoverState, env: Environment, layer: Array, goal: Array
    ) -> TabularCoverState:
        cover, size, num_actions = state.cover, self.num_states, env.num_actions

        # Lines 3 to 6, for all targets at once. Each has its own data set, as the prose says.
        batch = collect_transitions(
            derive_keys(state.key, state.episodes),
            env,
            cover,
            layer,
            size * self.samples,
            num_rollouts=size,
            exploration=check_exploration(self.exploration, (size,)),
            visit_counts=state.visit_counts[layer],
        )
        indices = batch.roll_out
        partial = GoalConditionedPolicy(cover, goal, indices[0])
        final, _ = rollout.advance_episodes(env, partial, batch.after, until=goal, memory=indices)
        states = jnp.stack(
            [jax.vmap(IdentityDecoder())(each.obs) for each in (batch.before, final)]
        )
        # An episode that has ended is in the state `size`, which is counted only as a later one.
        is_running = stack_running_masks(batch.before, final)
        earlier, later = mask_ended(states, is_running, size)
        shape = (size, size, num_actions, size + (is_running is not None))
        counts = count_occurrences(shape, earlier, indices, batch.actions, later)
        # With no roll-out, the data sets have one distribution, so every target uses them all.
        pooled = jnp.where(layer + 1 == goal, counts.sum(1, keepdims=True), counts)

        # Lines 7 to 9: policy i takes the action most likely to reach state i, and keeps index i.
        targets = jnp.arange(size, dtype=jnp.int32)
        probabilities = jax.vmap(estimate_arrival_probabilities, in_axes=1)(pooled[:, :, None])
        actions = argmax_with_tolerance(probabilities[targets, :, 0, :, targets]).T
        policy = TabularLayerPolicy(IdentityDecoder(), targets * num_actions + actions)
        policies = set_entry(cover.layer_policies, (goal, layer), policy)

        status = batch.flag_failures(state.status).flag_not_finite(layer, final.total)
        is_invalid = mask_ended((states < 0) | (states >= size), is_running, False).any(1)
        status = status.flag(is_invalid[0], Code.OUT_OF_RANGE, layer)
        status = status.flag(is_invalid[1], Code.OUT_OF_RANGE, goal)
        undersampled = is_undersampled(earlier, size, size * num_actions, self.thresholds)
        label_counts = counts.transpose(0, 3, 1, 2).reshape(size, shape[-1], -1)
        label_probabilities = label_counts.sum((0, 1)) / jnp.maximum(counts.sum(), 1)
        evidence = compute_log_bayes_factor(label_counts, label_probabilities)
        has_distinct_states = (later.min() < later.max()) | ~final.is_running.all()
        return state.replace(
            episodes=state.episodes + earlier.size,
            status=status.flag(undersampled, Code.STALLED, goal),
            cover=cover.replace(layer_policies=policies),
            evidence=state.evidence.record_fit(goal, evidence, has_distinct_states),
            visit_counts=set_entry(state.visit_counts, goal, counts.sum((0, 1, 2))[:size]),
        )

    @jit
    def step(self, state: TabularCoverState, env: Environment) -> TabularCoverState:
        goal = state.step + 1

        def step_backward(index: Array, state: TabularCoverState) -> TabularCoverState:
            return self._extend_policies(state, env, goal - 1 - index, goal)

        return jax.lax.fori_loop(0, goal, step_backward, state).replace(step=goal)

    def metrics(self, state: TabularCoverState) -> dict[str, Array]:
        return state.evidence.get_metrics(state.step)

    @jit
    def result(self, state: TabularCoverState, env: Environment) -> CoverResult:
        status = state.evidence.flag_stall(state.status, 1, self.thresholds)
        return CoverResult(state.episodes, status, state.cover)


def musik_tab(
    key: Array,
    env: Environment,
    *,
    num_states: int,
    samples: int,
    exploration: Exploration | None = None,
    thresholds: Thresholds | None = None,
    **options: Unpack[RunOptions],
) -> CoverResult:
    """Learns a policy cover of an MDP whose observations are its states, numbered from 0.

    Policy i of each layer is Markov, and targets state i. The run takes
    `num_states * samples * H * (H - 1) / 2` episodes.

    Reference: Mhammedi, Foster and Rakhlin, "Representation Learning with Multi-Step Inverse
    Kinematics", ICML 2023, Algorithms 6 and 7.

    Args:
        num_states: A bound on the observations.
        samples: The episodes for each target and each pair of layers (n).
        exploration: An `Exploration` that weights the roll-in policies. By default, uniform.
        thresholds: The `Thresholds` of the status.

    >>> import jaxrl_bmdp as jb
    >>> env = jb.envs.tabular(jb.envs.twins(jax.random.key(0)))
    >>> jb.musik_tab(jax.random.key(1), env, num_states=4, samples=100)
    CoverResult(status='ok', episodes=2400, with cover)
    """
    check_tabular(checked := check_env(env), "musik")
    size = check_size("num_states", num_states)
    algorithm = MusIKTab(
        size,
        check_samples(samples, checked, size),
        check_exploration(exploration, (size,)),
        check_thresholds(thresholds),
    )
    return driver.run(algorithm, key, env, **options)
