"""A model as expected counts, and stepwise EM on the buffer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import get_namespace, run_while
from jaxrl_bmdp._utils.trees import make_stacked_zeros
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.em import Posterior, SymbolBatch, Tables, compute_expected_counts
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.probability import TINY
from jaxrl_bmdp.pomdp.solve.buffer import FoldSelection
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.termination import append_end_state, compute_end_probabilities

SAMPLE_CHUNKS = 16
"""The chunks on which models are compared, and on which merges and bonuses are estimated."""

_STEP_SIZE = 0.6


@stored("pomdp.solve.fit")
class Fit(struct.PyTreeNode):
    """Expected counts over S states, of which the first `state_count` are in use.

    Attributes:
        counts: Transitions and rewards are counted for each step, and emissions over all steps.
        is_shared: Whether the estimate pools the steps, so that the model is stationary.
    """

    counts: Tables
    state_count: Array
    is_shared: Array

    @classmethod
    def create(
        cls, horizon: int, num_actions: int, capacity: int, symbol_count: int, bin_count: int
    ) -> Fit:
        """One state, and no counts."""
        rows = (horizon, num_actions, capacity)
        emissions = (capacity, symbol_count), (1, num_actions, capacity, symbol_count)
        shapes = (capacity,), (*rows, capacity), *emissions, (*rows, bin_count), rows
        counts = Tables(*(jnp.zeros(shape, jnp.float32) for shape in shapes))
        return cls(counts, jnp.int32(1), jnp.bool(True))

    @property
    def capacity(self) -> int:
        return self.counts.start.shape[-1]

    @property
    def is_active(self) -> Any:
        """`[S]`."""
        return np.arange(self.capacity) < self.state_count

    @property
    def visits(self) -> Array:
        """`[H, A, S]` the expected number of times that each action was taken in each state."""
        return self.counts.reward_bins.sum(-1)

    @property
    def occurrences(self) -> Array:
        """`[S]` the expected number of times that each state occurred."""
        return self.counts.start + self.counts.emissions.sum((0, 1, 3))

    def pool_if_shared(self, counts: Array) -> Array:
        """`[H, ...]` counts, with each step's replaced by the total if the steps are pooled."""
        return jnp.where(self.is_shared, counts.sum(0), counts)


def _smooth_rows(counts: Array, prior: ArrayLike, pseudocount: float) -> Array:
    return (counts + pseudocount * prior) / (counts.sum(-1, keepdims=True) + pseudocount)


def _shrink_rows(
    counts: Array, pooled: Array, threshold: ArrayLike, pseudocount: float
) -> tuple[Array, Array]:
    """James-Stein estimates of rows of probabilities, and the weight of each row's own counts.

    A row equals `pooled` until its chi-squared statistic is `threshold` per degree of freedom.
    """
    totals = counts.sum(-1, keepdims=True)
    expected = totals * pooled
    statistic = ((counts - expected) ** 2 / (expected + pseudocount)).sum(-1, keepdims=True)
    degrees = jnp.maximum(jnp.minimum(expected + counts, 1).sum(-1, keepdims=True) - 1, 1)
    weights = jnp.maximum(1 - threshold * degrees / (statistic + TINY), 0) / (totals + 1)
    return pooled + weights * (counts - expected), weights


# The two steps of EM take no user code, and run too often for `jit` to search for it.
@jax.jit
def estimate_tables(fit: Fit, config: SolveConfig) -> Tables:
    """The M step. Rows are pooled over steps, and emissions over actions, unless they differ."""
    counts, pseudocount = fit.counts, config.pseudocount
    step_threshold = jnp.where(fit.is_shared, jnp.inf, jnp.float32(config.step_threshold))

    def estimate_steps(counts: Array, prior: Array) -> tuple[Array, Array]:
        pooled = _smooth_rows(counts.sum(0), prior, pseudocount)
        return _shrink_rows(counts, pooled, step_threshold, pseudocount)

    def estimate_marginal(counts: Array, axes: tuple[int, ...]) -> Array:
        return _smooth_rows(counts.sum(axes, keepdims=True)[0], 1 / counts.shape[-1], pseudocount)

    uniform = jnp.float32(fit.is_active) / fit.state_count
    emissions = jnp.concatenate([counts.first_emissions[None], counts.emissions[0]])
    by_state = estimate_marginal(counts.emissions, (0, 1))
    emissions = _shrink_rows(emissions, by_state, config.action_threshold, pseudocount)[0]

    bins, weights = estimate_steps(
        counts.reward_bins, estimate_marginal(counts.reward_bins, (0, 2))
    )
    visits, sums = fit.visits, counts.rewards
    by_action = sums.sum((0, 2)) / (visits.sum((0, 2)) + TINY)
    pooled = (sums.sum(0) + pseudocount * by_action[:, None]) / (visits.sum(0) + pseudocount)
    return Tables(
        start=_smooth_rows(counts.start, uniform, pseudocount),
        transitions=estimate_steps(counts.transitions, uniform)[0],
        first_emissions=emissions[0],
        emissions=emissions[None, 1:],
        reward_bins=bins,
        rewards=pooled + weights[..., 0] * (sums - visits * pooled),
    )


@jit(static_argnums=(1, 2))
def build_model(tables: Tables, num_states: int, can_end: bool) -> Model:
    """The model of `tables`, without their spare states, and with an end state if `can_end`."""
    model = tables.to_model(len(tables.transitions)).replace(
        start=tables.start[:num_states],
        transitions=tables.transitions[..., :num_states, :num_states],
        emissions=tables.emissions[..., :num_states, :],
        first_emissions=tables.first_emissions[:num_states],
        rewards=tables.rewards[..., :num_states],
    )
    if not can_end:
        return model
    return append_end_state(model, compute_end_probabilities(tables.reward_bins)[..., :num_states])


@jax.jit
def _run_e_step(
    fit: Fit, tables: Tables, data: FoldSelection, first_index: Array, chunk_count: Array
) -> tuple[Fit, Array, tuple[SymbolBatch, Posterior]]:
    """Moves the counts towards those of `chunk_count` chunks, scaled to all of `data`.

    Returns:
        The fit, the log likelihood of those chunks, and the last one with its posterior.
    """

    def count_chunk(index: Array) -> tuple[tuple[Tables, Array], tuple[SymbolBatch, Posterior]]:
        chunk = data.get_chunk(first_index + index)
        counts, posterior = compute_expected_counts(tables, chunk)
        return (counts, posterior.log_likelihoods.sum()), (chunk, posterior)

    def add_chunk(index: Array, carry: tuple) -> tuple:
        sums, last = count_chunk(index)
        return jax.tree.map(jnp.add, carry[0], sums), last

    zeros = make_stacked_zeros(jax.eval_shape(count_chunk, chunk_count))
    chunk_count = jnp.minimum(chunk_count, data.chunk_count)
    (counts, log_likelihood), last = jax.lax.fori_loop(0, chunk_count, add_chunk, zeros)
    # Counts from all of the data have no sampling noise to average out.
    step_size = jnp.where(chunk_count == data.chunk_count, 1, jnp.float32(_STEP_SIZE))
    old_scale = (1 - step_size) * data.size / jnp.maximum(fit.counts.start.sum(), 1)
    new_scale = step_size * data.size / jnp.maximum(counts.start.sum(), 1)
    counts = jax.tree.map(lambda a, b: old_scale * a + new_scale * b, fit.counts, counts)
    return fit.replace(counts=counts), log_likelihood, last


def run_stepwise_em(
    fit: Fit,
    data: FoldSelection,
    iterations: ArrayLike,
    chunk_count: ArrayLike,
    config: SolveConfig,
) -> tuple[Fit, Array]:
    """Runs EM with `chunk_count` chunks an iteration, the first of which depends on `data` alone.

    Returns:
        The fit, and the log likelihood of the last iteration's chunks before its M step.
    """
    # One dtype lets every caller share one compiled program.
    chunk_count = get_namespace(chunk_count).int32(chunk_count)

    def update_fit(carry: tuple[Array, Fit, Array]) -> tuple[Array, Fit, Array]:
        iteration, fit, _ = carry
        tables, index = estimate_tables(fit, config), data.size + iteration * chunk_count
        fit, log_likelihood, _ = _run_e_step(fit, tables, data, index, chunk_count)
        return iteration + 1, fit, log_likelihood

    initial: Any = np.int32(0), fit, np.float32(0)
    return run_while(lambda carry: carry[0] < iterations, update_fit, initial)[1:]


def sum_posteriors(
    function: Callable[[SymbolBatch, Posterior], Array],
    shape: tuple[int, ...],
    fit: Fit,
    tables: Tables,
    data: FoldSelection,
) -> tuple[Array, Array]:
    """Sums `function`, whose result has `shape`, over at most `SAMPLE_CHUNKS` chunks.

    Returns:
        The sum, and the ratio of all chunks to those.
    """
    xp = get_namespace(data.size)
    chunk_count = xp.minimum(data.chunk_count, SAMPLE_CHUNKS)

    def add_chunk(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        index, total = carry
        chunk, posterior = _run_e_step(fit, tables, data, index, np.int32(1))[2]
        return index + 1, function(chunk, posterior) + total

    initial: Any = np.int32(0), np.zeros(shape, np.float32)
    total = run_while(lambda carry: carry[0] < chunk_count, add_chunk, initial)[1]
    return total, xp.float32(data.chunk_count) / xp.float32(chunk_count)
