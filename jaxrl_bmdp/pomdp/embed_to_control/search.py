"""Line 13 of Algorithm 1: a constrained search for the model of highest value in the set."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.pomdp.embed_to_control.confidence import ConfidenceSet, Losses
from jaxrl_bmdp.pomdp.embed_to_control.config import EtcConfig
from jaxrl_bmdp.pomdp.embed_to_control.dataset import Dataset
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.planning.batched import quantise_observations
from jaxrl_bmdp.pomdp.planning.finite_horizon import LayeredVectors, init_vectors, sweep_layers
from jaxrl_bmdp.pomdp.policies import compute_graph_value

_FITTED_SWEEPS = 2
_PENALTY_WEIGHT = 10.0
# The penalty starts inside the set, at this fraction of the slack from the boundary.
_PENALTY_OFFSET = 0.3
# The probability of a uniform action when the value is differentiated, so every row has a gradient.
_ACTION_NOISE = 0.05
_CENTRING_DECAY = 0.3
_BACKTRACKING_FACTOR, _MIN_STEP_SIZE = 0.7, 0.03
_MAX_LIMIT = 1e15


class SearchSpace(NamedTuple):
    """The model class Θ, parameterised by offsets from the fitted model.

    Attributes:
        initial_offsets: Zeros, in the shape of the offsets.
        build_model: Maps offsets and a step size to a model and its ψ, or `None` if it is tabular.
            At step size 0 it gives the `fitted` model.
    """

    fitted: Model
    initial_offsets: PyTree
    build_model: Callable[[PyTree, Array], tuple[Model, Array | None]]


class Candidate(struct.PyTreeNode):
    """A model, and the plan on it."""

    model: Model
    plan: LayeredVectors


class _Iterate(NamedTuple):
    """The state of the search. `model` and `is_feasible` describe the last evaluated point."""

    step_index: Array
    offsets: PyTree
    optimizer_state: PyTree
    step_size: Array
    model: Model
    is_feasible: Array


def _normalise_excess(terms: Array, limits: Array, fitted: Array) -> Array:
    """How far `[L, ...]` `terms` exceed `[L]` `limits`, in units of the fitted model's slack."""
    limits = jnp.minimum(limits, _MAX_LIMIT)
    slack = jnp.maximum(limits - fitted, 0.01 * fitted + 1e-6)
    return ((terms - limits[:, None]) / slack[:, None]).ravel()


def maximise_value(
    space: SearchSpace,
    confidence: ConfidenceSet,
    fitted_terms: tuple[Losses, Array],
    dataset: Dataset,
    config: EtcConfig,
) -> tuple[Candidate, Candidate]:
    """Repeats Adam steps on the penalised value, backtracking into the set, and planning.

    Args:
        fitted_terms: The losses of the fitted model, and its `[H]` norms of U†.

    Returns:
        The fitted model, and the best model that was found in the set. That is the fitted model if
        none had a higher value.
    """
    basis, fitted = space.fitted.basis, space.fitted.replace(basis=None)
    limits = confidence.radius, config.inverse_norm_factor * fitted_terms[1]
    # Real observations are discretised once, because the search leaves their densities fixed.
    for_losses = confidence.discretise_model(space.fitted)
    for_planning = quantise_observations(space.fitted)

    def discretise_like(model: Model, template: Model) -> Model:
        if basis is None:
            return model
        return template.replace(
            start=model.start, transitions=model.transitions, rewards=model.rewards
        )

    def compute_objective(
        offsets: PyTree, step_size: Array, plan: LayeredVectors, block: Array
    ) -> tuple[Array, tuple[Model, Array]]:
        model, psi = space.build_model(offsets, step_size)
        terms = confidence.compute_residual_norms(discretise_like(model, for_losses), psi)
        excess = jax.tree.map(_normalise_excess, terms, limits, fitted_terms)
        excess = jnp.concatenate(jax.tree.leaves(excess))
        penalty = _PENALTY_WEIGHT * (jax.nn.relu(excess + _PENALTY_OFFSET) ** 2).sum()
        value = compute_graph_value(discretise_like(model, for_planning), plan.graph, _ACTION_NOISE)
        # The value raises only the states that the plan visits, which is a poor local optimum.
        # The first block therefore only approaches the analytic centre of the feasible rewards.
        rewards = (model.rewards - dataset.min_rewards.min()) / dataset.reward_span
        centring = jnp.log(jnp.maximum(rewards, 0) + 0.01).mean((1, 2)).sum()
        centring_weight = _CENTRING_DECAY ** jnp.maximum(block - 1, 0)
        objective = penalty - (block > 0) * value / dataset.reward_span - centring_weight * centring
        return objective, (model.replace(basis=None), (excess <= 0).all())

    step_count = max(config.search_blocks * config.search_steps, 1)
    schedule = optax.cosine_decay_schedule(config.search_learning_rate, step_count, 0.1)
    optimizer = optax.flatten(optax.adam(schedule, b1=0.7, b2=0.9))

    def run_block(carry: tuple, block: Array) -> tuple[tuple, Candidate]:
        iterate, plan, best = carry

        def is_running(iterate: _Iterate) -> Array:
            is_backtracking = ~iterate.is_feasible & (iterate.step_size > _MIN_STEP_SIZE)
            return (block >= 0) & ((iterate.step_index <= config.search_steps) | is_backtracking)

        # Adam steps and backtracking steps share one loop, so that the losses are compiled once.
        def update_iterate(iterate: _Iterate) -> _Iterate:
            step_index, offsets, optimizer_state, step_size = iterate[:4]
            gradient, evaluation = jax.grad(compute_objective, has_aux=True)(
                offsets, step_size, plan, block
            )
            updates, next_state = optimizer.update(gradient, optimizer_state)
            updated = optax.apply_updates(offsets, updates), next_state, step_size
            backtracked = offsets, optimizer_state, _BACKTRACKING_FACTOR * step_size
            point = optax.tree.where(step_index < config.search_steps, updated, backtracked)
            return _Iterate(step_index + 1, *point, *evaluation)

        iterate = iterate._replace(step_index=jnp.zeros((), int), step_size=jnp.ones(()))
        iterate = jax.lax.while_loop(is_running, update_iterate, iterate)
        model = optax.tree.where(iterate.is_feasible, iterate.model, fitted)
        candidate = Candidate(model, sweep_layers(discretise_like(model, for_planning), plan))
        best = optax.tree.where(candidate.plan.value > best.plan.value, candidate, best)
        return (iterate, candidate.plan, best), best

    first = Candidate(fitted, init_vectors(for_planning, config.belief_points))
    offsets, zero = space.initial_offsets, jnp.zeros((), int)
    iterate = _Iterate(zero, offsets, optimizer.init(offsets), jnp.ones(()), fitted, zero > 0)
    # Blocks of negative index only plan on the fitted model, so that the planner is compiled once.
    blocks = jnp.arange(-_FITTED_SWEEPS, config.search_blocks)
    (_, _, best), history = jax.lax.scan(run_block, (iterate, first.plan, first), blocks)
    fitted_plan = take(history.plan, _FITTED_SWEEPS - 1)
    return Candidate(space.fitted, fitted_plan), best.replace(model=best.model.replace(basis=basis))
