"""What follows the collection of a stage: update the encoder and the counts, then review."""

import dataclasses
from functools import partial

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import apply_if, is_traced
from jaxrl_bmdp.block.solve.buffer import count_pending
from jaxrl_bmdp.block.solve.recoding import (
    refit_encoder,
    reset_tables,
    select_encoder,
    train_encoder,
)
from jaxrl_bmdp.block.solve.review import review_stage
from jaxrl_bmdp.block.solve.settings import SolveSettings
from jaxrl_bmdp.block.solve.state import LearnedTables, Schedule, SolveState, enlarge_tables
from jaxrl_bmdp.representation.encoder import MAX_CLUSTERS

_CODEBOOK_GROWTH, _EXACT_GROWTH = 4, 8  # Each growth costs a compilation, and a fit is quadratic.
_EDGE_GROWTH = 4
_MAX_TABLE_CELLS = 2**26


def _grow_tables(tables: LearnedTables, codes: bool, edges: bool) -> LearnedTables | None:
    """Tables with more room for `codes` and for `edges`, or None past the size limit."""
    sizes, growth = tables.sizes, _EXACT_GROWTH if tables.encoder.is_exact else _CODEBOOK_GROWTH
    capacity = sizes.codes * growth**codes
    # Each action of a code gets room for one edge at once.
    edge_capacity = max(sizes.edges * _EDGE_GROWTH**edges, capacity * sizes.num_actions)
    sizes = dataclasses.replace(sizes, codes=capacity, edges=edge_capacity)
    cells = sizes.horizon * max(sizes.codes * sizes.num_actions, sizes.edges)
    return enlarge_tables(tables, sizes) if cells <= _MAX_TABLE_CELLS else None


def _train_encoder(settings: SolveSettings, state: SolveState) -> SolveState:
    offset = (
        min(settings.config.max_offset, state.tables.sizes.horizon) if settings.multi_step else 1
    )
    encoder, status = train_encoder(state, settings.objective, settings.training, offset)
    schedule = _record_training(state.schedule, state.episodes)
    tables = state.tables.replace(encoder=encoder)
    return state.replace(tables=tables, status=status, schedule=schedule)


@jit
def _record_training(schedule: Schedule, episodes: Array) -> Schedule:
    return schedule.replace(next_training=2 * episodes, training_count=schedule.training_count + 1)


def _refit_encoder(settings: SolveSettings, state: SolveState) -> SolveState:
    tables, config = state.tables, settings.config.codebook
    if not is_traced(state) and tables.encoder.capacity < MAX_CLUSTERS:
        free = np.sum(~np.asarray(tables.encoder.codebook.is_active))
        if free <= config.max_splits:
            tables = _grow_tables(tables, codes=True, edges=False) or tables
    tables, episodes, gain = refit_encoder(state.step, tables, state.buffer, config)
    buffer = state.buffer.replace(episodes=episodes)
    return state.replace(
        tables=tables, buffer=buffer, schedule=state.schedule.replace(code_gain=gain)
    )


def _update_encoder(settings: SolveSettings, trains: Array, before: SolveState) -> SolveState:
    """Trains the network if `trains`, and refits the codebook."""
    state = before
    if settings.gradients:
        state = apply_if(trains, lambda state: _train_encoder(settings, state), state)
    state = _refit_encoder(settings, state)
    # New labels discard counts, which would loosen the bounds for nothing.
    is_discarded = _is_confirmed(state.schedule)
    return apply_if(
        is_discarded, lambda state: state.replace(tables=before.tables, buffer=before.buffer), state
    )


@jit
def _is_confirmed(schedule: Schedule) -> Array:
    return schedule.is_confirming & (schedule.code_gain == 0)


def _count_buffer(state: SolveState) -> SolveState:
    """Counts all pending steps. Outside `jit`, full tables grow."""
    tables, episodes = state.tables, state.buffer.episodes
    while True:
        encoder, counts, episodes, fits = count_pending(tables.encoder, tables.counts, episodes)
        tables = tables.replace(encoder=encoder, counts=counts)
        full = [] if is_traced(fits) else (~np.asarray(fits)).tolist()
        if not any(full) or (larger := _grow_tables(tables, *full)) is None:
            return state.replace(tables=tables, buffer=state.buffer.replace(episodes=episodes))
        tables = larger


def learn_from_buffer(
    settings: SolveSettings, state: SolveState, discount: ArrayLike, is_offline: ArrayLike
) -> SolveState:
    """Ends a stage. A plain call compiles only the parts that it needs.

    Args:
        is_offline: Whether the episodes were logged, so that no more can follow.
    """
    choice, status = select_encoder(state, settings.config)
    state = state.replace(status=status, schedule=state.schedule.replace(code_gain=np.int32(-1)))
    state = apply_if(choice.resets, lambda state: reset_tables(state, choice.is_exact), state)
    state = apply_if(choice.refits, partial(_update_encoder, settings, choice.trains), state)
    state = _count_buffer(state)
    batch_size = settings.get_batch_size(state.tables.encoder.capacity)
    tables, schedule, status = review_stage(
        state, discount, is_offline, settings.config, batch_size
    )
    return state.replace(tables=tables, schedule=schedule, status=status)
