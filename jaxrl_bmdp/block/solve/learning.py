"""What follows the collection of a stage: update the encoder and the counts, then review."""

from functools import partial

from jax import Array

from jaxrl_bmdp._utils.control_flow import apply_if, get_namespace, is_traced, to_host
from jaxrl_bmdp._utils.trees import cast_like
from jaxrl_bmdp.block.solve.buffer import measure_repetition
from jaxrl_bmdp.block.solve.recoding import fit_scaler, refit_encoder, train_encoder
from jaxrl_bmdp.block.solve.review import review_stage
from jaxrl_bmdp.block.solve.settings import SolveSettings
from jaxrl_bmdp.block.solve.stage import count_buffer
from jaxrl_bmdp.block.solve.state import LearnedTables, SolveState, grow_tables
from jaxrl_bmdp.core.status import Code
from jaxrl_bmdp.representation.encoder import MAX_CLUSTERS


def _reset_tables(
    settings: SolveSettings, is_exact: Array, distinct_count: Array, state: SolveState
) -> SolveState:
    """Empties the tables, and marks the whole buffer as not counted."""
    sizes, buffer = state.tables.sizes, state.buffer
    if not is_traced(state):
        expected_count = int(is_exact) * int(distinct_count)
        sizes = settings.get_table_sizes(
            sizes.spec, sizes.horizon, sizes.num_actions, expected_count
        )
    xp, tables = get_namespace(state), LearnedTables.create(sizes)
    scaler = apply_if(~is_exact, lambda _: fit_scaler(buffer), tables.encoder.scaler)
    cleared = {
        name: xp.zeros(table.shape, table.dtype)
        for name in ("codes", "is_counted")
        for table in [getattr(buffer.episodes, name)]
    }
    return state.replace(
        tables=tables.replace(encoder=tables.encoder.replace(is_exact=is_exact, scaler=scaler)),
        buffer=buffer.replace(episodes=buffer.episodes.replace(**cleared)),
    )


def _select_encoder(settings: SolveSettings, state: SolveState) -> tuple[SolveState, Array]:
    """Chooses between exact matching and a codebook, by how often observations recur.

    Returns:
        The state, and whether its tables were reset.
    """
    config, schedule, spec = settings.config, state.schedule, state.tables.sizes.spec
    repetition, was_exact, has_counts = to_host(
        (
            measure_repetition(state.buffer.episodes),
            state.tables.encoder.is_exact,
            state.tables.counts.starts,
        )
    )
    xp = get_namespace(state)
    threshold = xp.where(was_exact, config.max_novelty, config.min_novelty)
    is_exact = repetition.novelty.sum() <= threshold * repetition.repeats.sum()
    if settings.num_states is not None:
        is_exact &= repetition.distinct.max() < settings.num_states + 0.5
    # One integer is only a name, in which a codebook could find no structure.
    is_exact = settings.proposals & (is_exact | (spec.size == 1 and spec.dtype.kind != "f"))
    is_kept = (state.episodes < schedule.first_fit) & ~schedule.needs_reset
    is_exact = xp.where(is_kept, was_exact, is_exact)

    size = xp.minimum(to_host(state.buffer.count), state.buffer.capacity)
    is_unbounded = is_exact & (settings.num_states is None) & (2 * repetition.own_starts[0] > size)
    is_unbounded &= size >= xp.minimum(config.unbounded_episodes, state.buffer.capacity)
    resets = (is_exact != was_exact) | ~has_counts.any() | schedule.needs_reset
    updated = schedule.replace(
        code_gain=-1,
        first_fit=schedule.first_fit * ~resets,
        needs_reset=False,
        is_confirming=schedule.is_confirming & ~resets,
        is_codebook_full=schedule.is_codebook_full & ~resets,
    )
    state = state.replace(
        status=state.status.flag(is_unbounded, Code.UNBOUNDED_STATES, -1),
        schedule=cast_like(updated, schedule),
    )
    reset = partial(_reset_tables, settings, is_exact, repetition.first_occurrences.sum())
    return apply_if(resets, reset, state), resets


def _train_encoder(settings: SolveSettings, state: SolveState) -> SolveState:
    horizon, schedule = state.tables.sizes.horizon, state.schedule
    offset = min(settings.config.max_offset, horizon) if settings.multi_step else 1
    encoder = train_encoder(
        state.key, state.tables.encoder, state.buffer, settings.objective, settings.training, offset
    )
    updated = schedule.replace(
        next_training=2 * state.episodes, training_count=schedule.training_count + 1
    )
    return state.replace(
        tables=state.tables.replace(encoder=encoder),
        status=state.status.flag(~to_host(encoder.is_trained), Code.DIVERGED, -1),
        schedule=cast_like(updated, schedule),
    )


def _update_encoder(settings: SolveSettings, trains: Array, before: SolveState) -> SolveState:
    """Trains the network if `trains`, and refits the codebook."""
    state, config = before, settings.config.codebook
    if settings.gradients:
        state = apply_if(trains, partial(_train_encoder, settings), state)
    tables = state.tables
    can_grow = not is_traced(state) and tables.encoder.capacity < MAX_CLUSTERS
    if can_grow and tables.encoder.capacity - tables.encoder.code_count <= config.max_splits:
        tables = grow_tables(tables, codes=True, edges=False) or tables
    codebook, counts, episodes, is_full = refit_encoder(
        state.step, tables.encoder, tables.counts, state.buffer, config
    )
    encoder = tables.encoder.replace(codebook=codebook)
    gain = get_namespace(state).maximum(encoder.code_count - tables.encoder.code_count, 0)
    # In a plain call, a full codebook grows before the next fit.
    is_full = to_host(is_full) & (not can_grow)
    schedule = state.schedule.replace(code_gain=gain, is_codebook_full=is_full)
    state = state.replace(schedule=cast_like(schedule, state.schedule))

    def accept_fit(state: SolveState) -> SolveState:
        buffer = state.buffer.replace(episodes=episodes)
        return state.replace(tables=tables.replace(encoder=encoder, counts=counts), buffer=buffer)

    # New labels discard counts, which would loosen the bounds for nothing.
    is_discarded = state.schedule.is_confirming & (gain == 0)
    return apply_if(~is_discarded, accept_fit, state.replace(tables=before.tables))


def learn_from_buffer(settings: SolveSettings, state: SolveState, weights: Array) -> SolveState:
    """Ends a stage. A plain call compiles only the parts that it needs.

    Args:
        weights: `[H]` the weight of each layer's reward in the return.
    """
    state, resets = _select_encoder(settings, state)
    schedule, episodes = state.schedule, state.episodes
    trains = schedule.needs_training & (episodes >= schedule.next_training)
    refits = resets | trains | (episodes >= schedule.next_fit)
    refits &= ~to_host(state.tables.encoder.is_exact) & (episodes >= schedule.first_fit)
    state = apply_if(refits, partial(_update_encoder, settings, trains), state)
    return review_stage(settings, count_buffer(state), weights)
