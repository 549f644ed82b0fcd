"""The statistical tests from which a run's status follows."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp.block.collection import TransitionBatch, get_running_mask
from jaxrl_bmdp.block.layer_policies import LayerPolicy
from jaxrl_bmdp.block.thresholds import Thresholds
from jaxrl_bmdp.core.status import Code, Status
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.datasets import mask_ended
from jaxrl_bmdp.representation.decoder import Decoder
from jaxrl_bmdp.representation.evidence import (
    EPSILON,
    compute_log_bayes_factor,
    count_occurrences,
)


def is_undersampled(
    codes: Array, num_codes: int, num_labels: ArrayLike, thresholds: Thresholds
) -> Array:
    """Whether too many of the `[n]` rows lie in codes with too few rows for each label."""
    counts = count_occurrences((num_codes,), codes)
    is_rare = counts < thresholds.min_samples_per_label * num_labels
    return (counts * is_rare).sum() > thresholds.max_undersampled_fraction * codes.size


def _compute_wilson_bound(successes: Array, trials: Array, z: float) -> Array:
    """An end of Wilson's interval for a probability: the lower one if `z` is negative."""
    offset = z * jnp.sqrt(successes * (trials - successes) / jnp.maximum(trials, 1) + z**2 / 4)
    return (successes + z**2 / 2 + offset) / jnp.maximum(trials + z**2, EPSILON)


@stored("block.coverage_lower_bound")
class CoverageLowerBound(struct.PyTreeNode):
    """Visitation probabilities observed one step from the previous layer, which a cover must match.

    Attributes:
        decoder: The decoder of the layer.
        probabilities: `[S]` a lower confidence bound on the probability of reaching each code.
    """

    decoder: Decoder
    probabilities: Array

    @classmethod
    def estimate(
        cls,
        batch: TransitionBatch,
        policy: LayerPolicy,
        decoder: Decoder,
        codes: Array,
        thresholds: Thresholds,
    ) -> CoverageLowerBound:
        """The bounds from the episodes whose action agrees with `policy`. They reached `codes`."""
        targets = jnp.arange(len(decoder.codes), dtype=jnp.int32)
        select_all = jax.vmap(jax.vmap(policy.select_label, in_axes=(None, 0)), in_axes=(0, None))
        actions = mask_ended(
            select_all(batch.before.obs, targets).T, get_running_mask(batch.before), 0
        )
        on_policy = (actions == batch.actions).T
        roll_ins = jax.nn.one_hot(batch.roll_in, len(targets), dtype=jnp.float32, axis=0)
        successes = roll_ins @ (on_policy & (codes[:, None] == targets))
        bounds = _compute_wilson_bound(successes, roll_ins @ on_policy, -thresholds.standard_errors)
        return cls(decoder, bounds.max(0))

    def check_cover(self, batch: TransitionBatch, thresholds: Thresholds) -> tuple[Array, Array]:
        """Tests the layer's cover on new episodes.

        Returns:
            The evidence that its policies reach different codes, and whether a bound is violated.
        """
        size, is_running = len(self.probabilities), get_running_mask(batch.before)
        codes = mask_ended(jax.vmap(self.decoder)(batch.before.obs), is_running, size)
        counts = count_occurrences((size, size + (is_running is not None)), batch.roll_in, codes)
        trials = counts.sum(1, keepdims=True)
        upper_bounds = _compute_wilson_bound(counts, trials, thresholds.standard_errors).max(0)
        required = thresholds.coverage_ratio * self.probabilities - thresholds.coverage_tolerance
        evidence = compute_log_bayes_factor(counts, counts.sum(0) / codes.size)
        return evidence, (upper_bounds[:size] < required).any()


@stored("block.layer_evidence")
class LayerEvidence(struct.PyTreeNode):
    """The evidence that a run has learned about each layer.

    A layer without evidence may be one where the action has no effect, so it is no failure. A run
    has stalled if no layer has evidence, or if from some layer on none has evidence or distinct
    states. The last layer is exempt, because many tasks end in a single state.

    Attributes:
        log_bayes_factors: `[H]` the maximum over the fits of each layer.
        has_distinct_states: `[H]` whether a layer is known to have several reachable states, or
            episodes that have ended.
    """

    log_bayes_factors: Array
    has_distinct_states: Array

    @classmethod
    def create(cls, horizon: int) -> LayerEvidence:
        """The evidence before any fit."""
        return cls(jnp.zeros(horizon, jnp.float32), jnp.zeros(horizon, bool))

    def record_fit(
        self, layer: Array, log_bayes_factor: Array, has_distinct_states: ArrayLike = False
    ) -> LayerEvidence:
        """Adds the outcome of one fit for `layer`."""
        return LayerEvidence(
            self.log_bayes_factors.at[layer].max(log_bayes_factor),
            self.has_distinct_states.at[layer].max(has_distinct_states),
        )

    def get_metrics(self, layer: Array) -> dict[str, Array]:
        """The metrics of a step that learned `layer`."""
        return {"layer": layer, "evidence": self.log_bayes_factors[layer]}

    def flag_stall(self, status: Status, first_layer: int, thresholds: Thresholds) -> Status:
        """The final status of a run that had to learn the layers from `first_layer` on."""
        horizon = len(self.log_bayes_factors)
        learned = self.log_bayes_factors > thresholds.significant_evidence
        stall_layer = ((learned | self.has_distinct_states) * jnp.arange(1, horizon + 1)).max()
        status = status.flag(~learned.any() & (first_layer < horizon), Code.STALLED, first_layer)
        return status.flag(stall_layer < horizon - 1, Code.STALLED, stall_layer)
