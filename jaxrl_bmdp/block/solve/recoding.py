"""Updates the encoder from the replay buffer, and brings the counts in line with the new codes."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp.block.solve.buffer import EncodedEpisodes, ReplayBuffer
from jaxrl_bmdp.block.solve.counts import TransitionCounts
from jaxrl_bmdp.core.training import Training
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.representation.codebook import Codebook, CodebookConfig
from jaxrl_bmdp.representation.encoder import Encoder
from jaxrl_bmdp.representation.features import CHUNK_SIZE, FeatureData, map_chunks
from jaxrl_bmdp.representation.multi_step import MultiStepInverseKinematics, train_network
from jaxrl_bmdp.representation.networks import Scaler
from jaxrl_bmdp.representation.objectives import Objective
from jaxrl_bmdp.representation.refitting import fit_codebook

_TOLERATED_CHANGE = 0.02


@jit
def fit_scaler(buffer: ReplayBuffer) -> Scaler:
    """The scaler of the first episodes in `buffer`."""
    observations, weights = (
        buffer.observations[:CHUNK_SIZE],
        buffer.episodes.is_observed[:CHUNK_SIZE],
    )
    return Scaler.fit(jax.lax.collapse(observations, 0, 2), jnp.float32(weights.ravel()))


@jit(static_argnames="max_offset")
def train_encoder(
    key: Array,
    encoder: Encoder,
    buffer: ReplayBuffer,
    objective: Objective | None,
    training: Training,
    max_offset: int,
) -> Encoder:
    """Trains the encoder's network on the buffer. One that diverges is marked as not trained."""
    episodes = buffer.episodes
    encoder = train_network(
        derive_keys(key, buffer.count, (2,))[1],
        encoder,
        Trajectories(
            buffer.observations, episodes.actions, episodes.rewards, lengths=episodes.lengths
        ),
        buffer.size,
        objective or MultiStepInverseKinematics(episodes.actions.shape[1], max_offset),
        training,
        max_offset,
    )
    is_finite = jnp.isfinite(encoder.compute_features(buffer.observations[0, 0]) ** 2).all()
    return encoder.replace(is_trained=is_finite)


def _recount(
    counts: TransitionCounts,
    episodes: EncodedEpisodes,
    labels: Array,
    is_active: Array,
) -> tuple[TransitionCounts, EncodedEpisodes]:
    """Gives `episodes` new `labels`, and removes the counts that these outdate.

    The buffer's steps of a code and action whose counts are removed are counted again. The others
    keep their counts, which include episodes that have left the buffer.
    """
    shape = (counts.starts.size, counts.num_actions)

    def count_by_pair(codes: Array, mask: Array) -> Array:
        return jnp.zeros(shape, jnp.float32).at[codes[:, :-1], episodes.actions].add(mask)

    is_changed = (episodes.codes != labels) & episodes.is_counted
    is_moved = (is_changed[:, :-1] | is_changed[:, 1:]) & episodes.is_counted[:, 1:]
    changes = count_by_pair(episodes.codes, is_moved) + count_by_pair(labels, is_moved)
    buffered = count_by_pair(episodes.codes, episodes.is_counted[:, 1:])
    pairs, successors, totals = counts.edges.keys[:, 0], counts.successors, counts.counts.sum(0)
    visits = jnp.zeros(changes.size, jnp.float32).at[pairs].add(totals).reshape(shape)
    # A few changes are tolerated, in proportion to the data that a removal would lose.
    lost_share = jnp.maximum(1 - buffered / jnp.maximum(visits, 1), 0)
    is_active = jnp.pad(is_active, (0, shape[0] - is_active.size))
    removed = (changes > _TOLERATED_CHANGE * buffered * lost_share) | ~is_active[:, None]
    removed = removed.ravel().at[pairs].max(~is_active[successors] & (totals > 0))

    removes_starts = is_changed[:, 0].any() | counts.starts.any(where=~is_active)
    counts = counts.remove_pairs(removed).replace(starts=counts.starts * ~removes_starts)
    is_removed = removed.reshape(shape)[labels[:, :-1], episodes.actions]
    is_removed = jnp.column_stack([jnp.full(len(labels), removes_starts), is_removed])
    return counts, episodes.replace(codes=labels, is_counted=episodes.is_counted & ~is_removed)


@jit
def refit_encoder(
    salt: Array,
    encoder: Encoder,
    counts: TransitionCounts,
    buffer: ReplayBuffer,
    config: CodebookConfig,
) -> tuple[Codebook, TransitionCounts, EncodedEpisodes, Array]:
    """Refits the codebook on the buffer.

    Returns:
        The codebook, the counts that still hold, the buffer's episodes with their new codes, and
        whether the codebook lacked room for a code.
    """
    episodes, spec = buffer.episodes, buffer.observations[0, 0]
    compute_features = jax.vmap(jax.vmap(encoder.compute_features))
    features = map_chunks(compute_features, buffer.observations, buffer.size)
    learned_size = jax.eval_shape(encoder.compute_learned_features, spec).size
    steps = (episodes.actions, episodes.rewards, episodes.is_terminal)
    data = FeatureData.create(features, *steps, episodes.is_observed, learned_size)
    codebook, labels, is_full = fit_codebook(salt, data, encoder.codebook, episodes.codes, config)
    return codebook, *_recount(counts, episodes, labels, codebook.is_active), is_full
