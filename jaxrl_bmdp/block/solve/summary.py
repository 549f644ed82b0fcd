"""Turns the final state of `solve` into a `Solution`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import get_namespace, is_traced, to_host
from jaxrl_bmdp.block.solve.counts import TransitionCounts
from jaxrl_bmdp.block.solve.estimation import (
    ModelEstimate,
    estimate_model,
    pool_layers,
)
from jaxrl_bmdp.block.solve.solution import UNIFORM, CodePolicy, Diagnostics, ModelCover, Solution
from jaxrl_bmdp.block.solve.state import SolveState
from jaxrl_bmdp.core.status import Code
from jaxrl_bmdp.representation.indexing import ABSENT


@jit
def _count_by_endpoints(counts: TransitionCounts) -> Array:
    """`[H, E]` how often any action led from each edge's code to its next code."""
    (pairs, successors), num_actions = counts.edges.keys.T, counts.num_actions
    siblings = pairs // num_actions * num_actions + jnp.arange(num_actions)[:, None]
    ids = counts.edges.find(jnp.stack(jnp.broadcast_arrays(jnp.int32(siblings), successors), -1))
    return counts.counts[:, ids].sum(1)


def compute_diagnostics(counts: TransitionCounts) -> Diagnostics:
    """The statistics of each layer."""
    tables = (counts.counts, _count_by_endpoints(counts), pool_layers(counts).layer_visits)
    xp, (edge_counts, by_endpoints, visits) = get_namespace(tables), to_host(tables)
    visits, episodes = visits.reshape(len(visits), -1, counts.num_actions), edge_counts.sum(1)

    def compute_log_loss(table: Array, totals: Array) -> Array:
        """Leave-one-out, with half a count added to each action."""
        totals = xp.maximum(totals - 1, 0) + counts.num_actions / 2
        losses = table * xp.log(totals / xp.maximum(table - 0.5, 0.5))
        return losses.reshape(len(table), -1).sum(1) / xp.maximum(episodes, 1)

    return Diagnostics(
        episodes=episodes.astype(np.int32),
        log_loss=compute_log_loss(edge_counts, by_endpoints),
        chance=compute_log_loss(visits, visits.sum(2, keepdims=True)),
        codes=visits.any(2).sum(1, dtype=np.int32),
    )


def _select_layer_codes(estimate: ModelEstimate, num_states: int | None) -> Array:
    """`[H + 1, S]` the most important codes of each layer, in the encoder's order."""
    visits, reachability = to_host((estimate.layer_visits, estimate.model.compute_reachability()))
    xp, capacity = get_namespace(estimate), estimate.model.num_codes
    importance = xp.pad(visits.sum(2), ((0, 1), (0, 0))) + reachability / 2
    if num_states is None:
        widest = capacity if is_traced(importance) else np.count_nonzero(importance, axis=1).max()
        num_states = max(int(widest), 1)
    importance = xp.pad(importance, ((0, 0), (0, num_states)))
    codes = xp.argsort(-importance, stable=True)[:, :num_states]
    codes = xp.sort(xp.where(xp.take_along_axis(importance, codes, 1) > 0, codes, capacity))
    return xp.where(codes < capacity, codes, ABSENT).astype(np.int32)


def build_solution(state: SolveState, num_states: int | None, weights: Array) -> Solution:
    """The result, with `num_states` codes a layer, or else as many as the widest layer has.

    Args:
        weights: `[H]` the weight of each layer's reward in the return.
    """
    tables, counts = state.tables, state.tables.counts
    estimate = estimate_model(counts, pool_layers(counts), tables.is_layered, weights)
    rewards, plans, acts_uniformly = to_host(
        (estimate.model.rewards, tables.plans, state.schedule.acts_uniformly)
    )
    model = estimate.model.replace(rewards=rewards * weights[:, None], reward_weights=weights)
    actions = get_namespace(state).where(acts_uniformly, UNIFORM, plans[0])
    solution = Solution(
        episodes=state.episodes,
        status=state.status.flag(~state.schedule.is_finished, Code.UNCERTAIN, -1),
        policy=CodePolicy(tables.encoder, actions),
        cover=ModelCover(tables.encoder, model, _select_layer_codes(estimate, num_states)),
        value_bounds=state.bounds,
        diagnostics=compute_diagnostics(counts),
        code_examples=to_host(tables.examples)[None],
        counts=counts,
    )
    return jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, Array) else jax.device_put(leaf), solution
    )
