"""Fits a codebook by expectation maximization, adding and deleting codes on the way."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp.representation.codebook import INACTIVE, Codebook, CodebookConfig, Moments
from jaxrl_bmdp.representation.features import FeatureData, map_chunks, multiply
from jaxrl_bmdp.representation.pruning import find_redundant_codes
from jaxrl_bmdp.representation.splitting import propose_codes

# The passes of a round. Each also re-estimates the moments, and labels every observation.
_ADD, _SETTLE, _DELETE = range(3)


class _FitState(struct.PyTreeNode):
    """The carry of a fit.

    Attributes:
        phase: Which pass of round `round` is next.
        most_codes: The highest number of codes after any round.
        idle_rounds: The number of rounds since that rose.
        has_deleted: Whether the latest pass deleted a code. The means of the codes that took over
            its observations are then out of date.
        is_full: Whether the latest pass that proposed codes had no room for one of them.
    """

    codebook: Codebook
    labels: Array
    round: Array
    phase: Array
    most_codes: Array
    idle_rounds: Array
    has_deleted: Array
    is_full: Array


def _build_classifier(
    data: FeatureData,
    codebook: Codebook,
    moments: Moments,
    codes: list[Array],
    config: CodebookConfig,
) -> tuple[Codebook, Array]:
    """The codebook for `codes`, and its `[N, T, K]` logits without `layer_bias`.

    Args:
        codes: The `[K]` means, active flags and expected squared errors of the means.
    """
    means, is_active, errors = codes
    white, offsets = (multiply(each, moments.whitening) for each in (means, moments.offsets))
    weights, layer_weights = (multiply(moments.whitening, each.T) for each in (white, offsets))
    bias = jnp.where(is_active, (errors - (white**2).sum(1)) / 2, INACTIVE)
    logits = map_chunks(lambda chunk: multiply(chunk, weights) + bias, data.features, data.count)

    # A layer's offset can absorb the state of a layer that has only one, and hide a wrong label.
    # So it is dropped where the codes explain the layer nearly as well without it.
    lengths = (offsets**2).sum(1)
    layer_bias = -multiply(offsets, white.T) - lengths[:, None] / 2
    gains = map_chunks(lambda x: (x + layer_bias).max(-1) - x.max(-1), logits, data.count)
    gains = gains.sum(0, where=data.is_observed) + (data.layer_sums * layer_weights.T).sum(1)
    has_offset = gains > config.offset_penalty * data.is_observed.sum(0) * lengths / 2
    layer_terms = (layer_weights * has_offset, layer_bias * has_offset[:, None])
    unchanged = (codebook.log_start, codebook.log_transitions, codebook.evidence)
    return Codebook(data.origin, means, weights, bias, *layer_terms, *unchanged), logits


def _run_pass(
    salt: Array, data: FeatureData, state: _FitState, config: CodebookConfig
) -> _FitState:
    labels, was_active = state.labels, state.codebook.is_active
    capacity = len(was_active)
    moments = Moments.estimate(data, labels, state.codebook.means, config)
    unchanged = (moments.means, was_active, jnp.zeros(capacity, jnp.float32))

    def add_codes() -> tuple[Array, ...]:
        proposals = propose_codes(salt + state.round, data, labels, moments, was_active, config)
        free = jnp.nonzero(~was_active[:-1], size=config.max_splits, fill_value=capacity)[0]
        slots = jnp.where(proposals.scores > 0, free, capacity)
        updates = zip(unchanged, (proposals.means, True, proposals.errors), strict=True)
        is_full = ((proposals.scores > 0) & (free == capacity)).any()
        return is_full, *(table.at[slots].set(update, mode="drop") for table, update in updates)

    is_full, *codes = jax.lax.cond(
        state.phase == _ADD, add_codes, lambda: (state.is_full, *unchanged)
    )
    has_new_codes = (codes[1] != was_active).any()
    codebook = state.codebook.fit_transitions(data, labels, config.min_transition)
    codebook, logits = _build_classifier(data, codebook, moments, codes, config)
    deleted, evidence = jax.lax.cond(
        state.phase == _DELETE,
        lambda: find_redundant_codes(data, codebook, labels, logits, moments, config),
        lambda: (jnp.zeros(capacity, bool), codebook.evidence),
    )
    # New codes have no transitions yet, so the features alone must win their observations.
    labeller = codebook.replace(layer_bias=codebook.layer_bias + deleted * INACTIVE)
    labels = labeller.label_episodes(data, logits, labels, config.context_weight * ~has_new_codes)
    is_emptied = (data.count_rows((capacity,), labels) == 0) & ((moments.sizes > 0) | ~was_active)
    bias = jnp.where(is_emptied, INACTIVE, codebook.bias)
    codebook = codebook.replace(bias=bias, evidence=evidence * ~is_emptied)

    # The first round always deletes, since new data can show that an old code is redundant.
    ends_round = (state.phase == _DELETE) | (
        (state.phase == _ADD) & ~has_new_codes & (state.round > 0)
    )
    code_count = ends_round * codebook.is_active.sum(dtype=jnp.int32)
    return _FitState(
        codebook=codebook,
        labels=labels,
        round=state.round + ends_round,
        phase=jnp.where(ends_round, _ADD, jnp.where(has_new_codes, _SETTLE, _DELETE)).astype("i4"),
        most_codes=jnp.maximum(state.most_codes, code_count),
        idle_rounds=jnp.where(code_count > state.most_codes, 0, state.idle_rounds + ends_round),
        has_deleted=deleted.any(),
        is_full=is_full,
    )


def fit_codebook(
    salt: Array, data: FeatureData, codebook: Codebook, labels: Array, config: CodebookConfig
) -> tuple[Codebook, Array, Array]:
    """Improves `codebook` and its `[N, T]` labels, until two rounds in a row gain no code.

    Args:
        salt: An integer that differs between calls, and varies the groups that are tested.

    Returns:
        The codebook, the labels, and whether it lacked room for a code.
    """

    def is_searching(state: _FitState) -> Array:
        return (state.round < config.max_rounds) & (state.idle_rounds < 2)

    def run_next_pass(state: _FitState) -> _FitState:
        phase = jnp.where(is_searching(state), state.phase, _SETTLE)
        return _run_pass(salt, data, state.replace(phase=phase), config)

    zero = jnp.zeros((), jnp.int32)
    codebook = codebook.replace(means=codebook.means + codebook.origin - data.origin)
    code_count = codebook.is_active.sum(dtype=jnp.int32)
    state = _FitState(
        codebook, labels, zero, zero, code_count, zero, jnp.bool(False), jnp.bool(False)
    )
    state = jax.lax.while_loop(lambda s: is_searching(s) | s.has_deleted, run_next_pass, state)
    # Real noise has heavier tails than a Gaussian, so a surprising code needs strong evidence.
    return (
        state.codebook.fit_transitions(data, state.labels, 1.0, config.context_weight),
        state.labels,
        state.is_full,
    )
