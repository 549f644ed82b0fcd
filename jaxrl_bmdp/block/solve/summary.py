"""Turns the final state of `solve` into a `Solution`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp.block.solve.counts import TransitionCounts
from jaxrl_bmdp.block.solve.model import SparseModel
from jaxrl_bmdp.block.solve.solution import CodePolicy, Diagnostics, ModelCover, Solution
from jaxrl_bmdp.block.solve.state import LearnedTables, SolveState
from jaxrl_bmdp.representation.indexing import ABSENT, KeyIndex


def _compute_diagnostics(counts: TransitionCounts, visits: Array) -> Diagnostics:
    """`visits` is `[H, K, A]`."""
    (pairs, successors), num_actions = counts.edges.keys.T, counts.num_actions
    endpoints = jnp.stack([pairs // num_actions, successors], axis=1)
    groups = KeyIndex.create(len(pairs)).insert(endpoints, pairs != ABSENT)[1]
    by_endpoints = scatter_add(jnp.zeros_like(counts.counts.T), groups, counts.counts.T)[groups].T
    episodes = counts.counts.sum(1)

    def compute_log_loss(counts: Array, totals: Array) -> Array:
        """Leave-one-out, with half a count added to each action."""
        probabilities = jnp.maximum(counts - 0.5, 0.5) / (
            jnp.maximum(totals - 1, 0) + num_actions / 2
        )
        losses = -(counts * jnp.log(probabilities)).reshape(len(counts), -1).sum(1)
        return losses / jnp.maximum(episodes, 1)

    return Diagnostics(
        episodes=episodes.astype(jnp.int32),
        log_loss=compute_log_loss(counts.counts, by_endpoints),
        chance=compute_log_loss(visits, visits.sum(2, keepdims=True)),
        codes=visits.any(2).sum(1, dtype=jnp.int32),
    )


@jit
def summarize_tables(
    tables: LearnedTables, discount: ArrayLike
) -> tuple[SparseModel, Diagnostics, Array]:
    """Also returns `[H + 1, K]` the importance of each code in each layer, or 0 if it has none."""
    counts = tables.counts
    estimate = counts.estimate_model(tables.is_layered, discount)
    last = jnp.zeros_like(counts.starts).at[estimate.model.successors].add(counts.counts[-1])
    importance = jnp.vstack([estimate.layer_visits.sum(2), last])
    importance += estimate.model.compute_reachability() / 2
    return estimate.model, _compute_diagnostics(counts, estimate.layer_visits), importance


@jit(static_argnames="size")
def _select_layer_codes(importance: Array, size: int) -> Array:
    """`[H + 1, size]` the most important codes of each layer, in the encoder's order."""
    capacity = importance.shape[1]
    scores, codes = jax.lax.top_k(jnp.pad(importance, ((0, 0), (0, size))), size)
    codes = jnp.sort(jnp.where(scores > 0, codes, capacity), axis=1)
    return jnp.where(codes < capacity, codes, ABSENT).astype(jnp.int32)


def build_solution(state: SolveState, num_states: int | None, discount: ArrayLike) -> Solution:
    """The result, with `num_states` codes a layer, or else as many as the widest layer has."""
    tables = state.tables
    model, diagnostics, importance = summarize_tables(tables, discount)
    if num_states is None and is_traced(importance):
        num_states = model.num_codes
    elif num_states is None:
        num_states = max(int(np.count_nonzero(np.asarray(importance), axis=1).max()), 1)
    return Solution(
        episodes=state.episodes,
        status=state.status,
        policy=CodePolicy(tables.encoder, tables.assessment.plans[0]),
        cover=ModelCover(tables.encoder, model, _select_layer_codes(importance, num_states)),
        value_bounds=tables.assessment.bounds,
        diagnostics=diagnostics,
        code_examples=tables.examples[None],
        counts=tables.counts,
    )
