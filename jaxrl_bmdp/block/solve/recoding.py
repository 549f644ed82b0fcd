"""Updates the encoder from the replay buffer, and brings the counts in line with the new codes."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp.block.solve.buffer import EncodedEpisodes, ReplayBuffer, measure_repetition
from jaxrl_bmdp.block.solve.config import SolveConfig
from jaxrl_bmdp.block.solve.counts import TransitionCounts
from jaxrl_bmdp.block.solve.state import NO_LIMIT, LearnedTables, SolveState
from jaxrl_bmdp.core.status import Code, Status
from jaxrl_bmdp.core.training import Training
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.representation.codebook import CodebookConfig
from jaxrl_bmdp.representation.encoder import Encoder
from jaxrl_bmdp.representation.features import CHUNK_SIZE, FeatureData, map_chunks
from jaxrl_bmdp.representation.multi_step import MultiStepInverseKinematics, train_network
from jaxrl_bmdp.representation.networks import Scaler
from jaxrl_bmdp.representation.objectives import Objective
from jaxrl_bmdp.representation.refitting import fit_codebook

_TOLERATED_CHANGE = 0.02


class EncoderChoice(struct.PyTreeNode):
    """What a stage does to the encoder.

    Attributes:
        is_exact: Whether observations are matched exactly, and not by a codebook.
        resets: Whether the tables start afresh, as after a change of `is_exact`.
        trains: Whether the network is trained.
        refits: Whether the codebook is refitted.
    """

    is_exact: Array
    resets: Array
    trains: Array
    refits: Array


@jit(static_argnames="config")
def select_encoder(state: SolveState, config: SolveConfig) -> tuple[EncoderChoice, Status]:
    """Chooses between exact matching and a codebook, by how often observations recur."""
    tables, buffer, schedule = state.tables, state.buffer, state.schedule
    repetition, was_exact = measure_repetition(buffer), tables.encoder.is_exact
    threshold = jnp.where(was_exact, config.max_novelty, config.min_novelty)
    num_states = state.limits.num_states
    is_exact = (repetition.novelty <= threshold) & (repetition.most_distinct < num_states + 0.5)
    spec = tables.sizes.spec
    # One integer is only a name, in which a codebook could find no structure.
    is_exact = tables.encoder.uses_inputs & (is_exact | (spec.size == 1 and spec.dtype.kind != "f"))
    is_open = buffer.count >= schedule.first_fit
    is_exact = jnp.where(is_open, is_exact, was_exact)

    is_unbounded = is_exact & (num_states == NO_LIMIT) & (repetition.start_novelty > 0.5)
    is_unbounded &= buffer.size >= min(config.unbounded_episodes, buffer.capacity)
    status = state.status.flag(is_unbounded, Code.UNBOUNDED_STATES, -1)
    resets = (is_exact != was_exact) | ~tables.counts.starts.any()
    trains = schedule.needs_training & (state.episodes >= schedule.next_training)
    refits = resets | trains | (state.episodes >= schedule.next_fit)
    may_fit = is_open & ~is_exact
    return EncoderChoice(is_exact, resets, trains & may_fit, refits & may_fit), status


@jit
def reset_tables(state: SolveState, is_exact: Array) -> SolveState:
    """Empties the tables, fits the encoder's scaler, and makes the whole buffer pending."""
    buffer, tables = state.buffer, LearnedTables.create(state.tables.sizes)
    observations = buffer.observations[:CHUNK_SIZE]
    weights = jnp.broadcast_to(buffer.is_filled[:CHUNK_SIZE], observations.shape[:2]).ravel()
    scaler = Scaler.fit(jax.lax.collapse(observations, 0, 2), jnp.float32(weights))
    codes = jnp.zeros_like(buffer.episodes.codes)
    episodes = buffer.episodes.replace(codes=codes, is_pending=buffer.is_filled & (codes == 0))
    return state.replace(
        tables=tables.replace(encoder=tables.encoder.replace(is_exact=is_exact, scaler=scaler)),
        buffer=buffer.replace(episodes=episodes),
    )


@jit(static_argnames="max_offset")
def train_encoder(
    state: SolveState, objective: Objective | None, training: Training, max_offset: int
) -> tuple[Encoder, Status]:
    """Trains the encoder's network on the buffer. One that diverges is not used."""
    buffer, horizon = state.buffer, state.tables.sizes.horizon
    encoder = train_network(
        derive_keys(state.key, state.episodes, (4,))[2],
        state.tables.encoder,
        Trajectories(buffer.observations, buffer.episodes.actions, buffer.episodes.rewards),
        buffer.size,
        objective or MultiStepInverseKinematics(horizon, max_offset),
        training,
        max_offset,
    )
    is_finite = jnp.isfinite(encoder.compute_features(buffer.observations[0, 0]) ** 2).all()
    status = state.status.flag(~is_finite, Code.DIVERGED, -1)
    return encoder.replace(is_trained=is_finite), status


def _recount(
    counts: TransitionCounts,
    episodes: EncodedEpisodes,
    labels: Array,
    is_filled: Array,
    is_active: Array,
) -> tuple[TransitionCounts, EncodedEpisodes]:
    """Gives `episodes` new `labels`, and removes the counts that these outdate.

    The buffer's steps of a code and action whose counts are removed become pending. The others
    keep their counts, which include episodes that have left the buffer.
    """
    shape = (counts.starts.size, counts.num_actions)

    def count_by_pair(codes: Array, mask: Array) -> Array:
        return jnp.zeros(shape, jnp.float32).at[codes[:, :-1], episodes.actions].add(mask)

    is_changed = (episodes.codes != labels) & is_filled
    is_moved = is_changed[:, :-1] | is_changed[:, 1:]
    changes = count_by_pair(episodes.codes, is_moved) + count_by_pair(labels, is_moved)
    buffered = count_by_pair(episodes.codes, ~episodes.is_pending[:, 1:] & is_filled)
    (pairs, successors), totals = counts.edges.keys.T, counts.counts.sum(0)
    visits = jnp.zeros(changes.size, jnp.float32).at[pairs].add(totals).reshape(shape)
    # A few changes are tolerated, in proportion to the data that a removal would lose.
    lost_share = jnp.maximum(1 - buffered / jnp.maximum(visits, 1), 0)
    is_active = jnp.pad(is_active, (0, shape[0] - is_active.size))
    removed = (changes > _TOLERATED_CHANGE * buffered * lost_share) | ~is_active[:, None]
    removed = removed.ravel().at[pairs].max(~is_active[successors] & (totals > 0))

    removes_starts = is_changed[:, 0].any() | counts.starts.any(where=~is_active)
    counts = counts.remove_pairs(removed).replace(starts=counts.starts * ~removes_starts)
    is_pending = removed.reshape(shape)[labels[:, :-1], episodes.actions]
    is_pending = jnp.column_stack([jnp.full(len(labels), removes_starts), is_pending]) & is_filled
    return counts, episodes.replace(codes=labels, is_pending=episodes.is_pending | is_pending)


@jit(static_argnames="config")
def refit_encoder(
    salt: Array, tables: LearnedTables, buffer: ReplayBuffer, config: CodebookConfig
) -> tuple[LearnedTables, EncodedEpisodes, Array]:
    """Refits the codebook on the buffer.

    Returns:
        The tables, the buffer's episodes with their new codes, and how many codes were gained.
    """
    encoder, episodes = tables.encoder, buffer.episodes
    compute_features = jax.vmap(jax.vmap(encoder.compute_features))
    features = map_chunks(compute_features, buffer.observations, buffer.size)
    learned = jax.eval_shape(encoder.compute_learned_features, tables.sizes.spec)
    data = FeatureData.create(
        features, episodes.actions, episodes.rewards, buffer.size, learned.size
    )
    codebook, labels = fit_codebook(salt, data, encoder.codebook, episodes.codes, config)
    counts, episodes = _recount(tables.counts, episodes, labels, data.is_filled, codebook.is_active)
    gain = jnp.maximum(codebook.is_active.sum() - encoder.codebook.is_active.sum(), 0)
    tables = tables.replace(encoder=encoder.replace(codebook=codebook), counts=counts)
    return tables, episodes, gain.astype(jnp.int32)
