"""Model selection: candidate decoders are proposed in turn, and the objective's evidence selects.

The search ends early only if the best candidate has significant evidence, and a test finds no
dependence between observations and labels that its codes miss.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.control_flow import apply_if
from jaxrl_bmdp._utils.trees import make_stacked_zeros
from jaxrl_bmdp.core.training import Training, split_held_out
from jaxrl_bmdp.representation import moments, proposals
from jaxrl_bmdp.representation.datasets import Dataset, mask_ended
from jaxrl_bmdp.representation.decoder import Decoder
from jaxrl_bmdp.representation.networks import Scaler
from jaxrl_bmdp.representation.objectives import CheckedObjective
from jaxrl_bmdp.representation.proposals import DecoderCandidate
from jaxrl_bmdp.representation.thresholds import SelectionThresholds

# The stages of the search, in order. Each contributes one candidate.
_CLUSTERS, _PREVIOUS, _DISCRIMINANTS, _LINEARIZED_NETWORKS, _NETWORKS = range(5)


class DecoderSearchResult(struct.PyTreeNode):
    """The best decoders so far.

    Attributes:
        decoders: One for each of the V views, stacked.
        codes: `[V, n]` their codes for the data set. `LayerFit` has them after `mask_codes`.
        evidence: Their log Bayes factor; for trained decoders, that of the held-out rows.
        has_clusters: `[V]` whether a view has several well-separated clusters.
        diverged: Whether networks were trained and every restart diverged.
    """

    decoders: Decoder
    codes: Array
    evidence: Array
    has_clusters: Array
    diverged: Array

    @classmethod
    def create(cls, decoders: Decoder, codes: Array, evidence: Array) -> DecoderSearchResult:
        """A result without clusters or divergence."""
        return cls(decoders, codes, evidence, jnp.zeros(len(codes), bool), jnp.zeros((), bool))


def standardize_views(views: Array) -> tuple[Scaler, Array]:
    """A scaler for each of `[V, n, ...]` views, and the `[V, n, d]` points that it gives."""
    scalers = jax.vmap(Scaler.fit)(views)
    points = jax.vmap(lambda scaler, view: jax.vmap(scaler)(view))(scalers, views)
    return scalers, points.reshape(*views.shape[:2], -1)


class _Selector(struct.PyTreeNode):
    """Scores and compares candidates on one data set."""

    objective: CheckedObjective
    data: Dataset
    thresholds: SelectionThresholds = struct.field(pytree_node=False)

    def score_candidate(self, codes: Array) -> tuple[Array, Array]:
        """The evidence of all rows, and the part of it that the held-out rows contribute."""
        rows = jnp.arange(self.data.labels.size)

        def compute_evidence(weights: Array) -> Array:
            counts = self.data.count_labels(codes, weights)
            return self.objective.compute_evidence(counts, self.data.label_probabilities)

        masks = jnp.stack([rows >= 0, rows < split_held_out(rows)[0].size])
        total, training = jax.vmap(compute_evidence)(masks)
        return total, total - training

    def compare_candidate(
        self, best: DecoderSearchResult, candidate: DecoderCandidate, stage: Array
    ) -> DecoderSearchResult:
        """Takes the candidate's decoder for each view in which that increases the evidence."""
        thresholds = self.thresholds
        swaps = np.array(list(itertools.product((False, True), repeat=len(best.codes))))
        codes = jnp.where(swaps[..., None], candidate.codes, best.codes)
        total, held_out = jax.vmap(self.score_candidate)(codes)

        # Differences among insignificant scores are no reason to discard separated clusters, which
        # carry a cover through layers where the action has no effect.
        replaces_clusters = (swaps & best.has_clusters).any(-1)
        floor = jnp.where(replaces_clusters, thresholds.significant_evidence, -jnp.inf)
        total_gains = jnp.maximum(total, floor) - jnp.maximum(total[0], floor)
        # A network can overfit its training rows, so it must also gain on the held-out rows.
        tolerance = jnp.where(stage == _NETWORKS, 0, thresholds.held_out_tolerance)
        gains = jnp.minimum(total_gains, held_out - held_out[0] + tolerance)
        index = jnp.argmax(gains - thresholds.replacement_margin * swaps.sum(-1, dtype=np.float32))
        evidence = jnp.where(stage >= _LINEARIZED_NETWORKS, held_out[index], total[index])
        return best.replace(
            decoders=jax.vmap(optax.tree.where)(
                jnp.asarray(swaps)[index], candidate.decoders, best.decoders
            ),
            codes=codes[index],
            evidence=jnp.where((index > 0) | (stage == _CLUSTERS), evidence, best.evidence),
        )

    def is_sufficient(self, best: DecoderSearchResult, whitened: Array, stage: Array) -> Array:
        """Whether the search may end after `stage`. A false negative costs only time."""
        data, significant = self.data, self.thresholds.significant_evidence
        earlier, later = data.pair_codes(best.codes)
        contexts = earlier * data.num_outcomes + later
        sizes = (data.num_outcomes**2, data.num_labels)

        def test_view(inputs: tuple[Array, Array | None]) -> Array:
            """Ended rows get a context of their own with one label, so they add no evidence."""
            points, is_running = inputs
            groups = (
                mask_ended(contexts, is_running, sizes[0] - 1),
                mask_ended(data.labels, is_running, 0),
            )
            return moments.compute_dependence_evidence(points, *groups, sizes)

        residual = jax.lax.map(test_view, (whitened, data.is_running)).max()
        clusters_suffice = (stage == _CLUSTERS) & best.has_clusters.all() & (residual < significant)
        # The test is linear, so it cannot validate a network, or a constant code for varying data.
        is_collapsed = (jnp.ptp(best.codes, axis=1) == 0) & whitened.any((1, 2))
        is_testable = (stage >= _DISCRIMINANTS) & ~(best.decoders.is_network | is_collapsed).any()
        fit_suffices = is_testable & (residual < self.thresholds.residual_evidence)
        return (best.evidence > significant) & (clusters_suffice | fit_suffices)


def select_decoders(
    key: Array,
    objective: CheckedObjective,
    data: Dataset,
    previous: Decoder,
    *,
    training: Training,
    thresholds: SelectionThresholds,
    use_proposals: bool,
) -> DecoderSearchResult:
    """Finds a decoder for each view of `data`.

    An objective without evidence cannot compare candidates, so its trained networks are the result.

    Args:
        previous: A decoder for each view, from an earlier fit: a candidate, and a warm start.
        use_proposals: Whether to try affine decoders first. If not, networks are always trained.
    """
    selector = _Selector(objective, data, thresholds)
    scalers, points = standardize_views(data.views)
    identity = jnp.broadcast_to(jnp.arange(data.num_codes, dtype=jnp.int32), previous.codes.shape)
    template = make_stacked_zeros(previous).replace(scaler=scalers, codes=identity)
    codes = jnp.zeros(points.shape[:2], jnp.int32)
    best = DecoderSearchResult.create(template, codes, jnp.float32(0))

    def train_networks(best: DecoderSearchResult) -> tuple[DecoderSearchResult, DecoderCandidate]:
        networks, diverged = proposals.propose_networks(
            key, template, objective, data, previous, training
        )
        return best.replace(diverged=diverged), networks

    if not objective.has_evidence:
        best, networks = train_networks(best)
        evidence = selector.score_candidate(networks.codes)[1]
        return best.replace(decoders=networks.decoders, codes=networks.codes, evidence=evidence)
    if not use_proposals:
        best, networks = train_networks(best)
        best = selector.compare_candidate(
            best, DecoderCandidate.create(previous, data), jnp.int32(_PREVIOUS)
        )
        return selector.compare_candidate(best, networks, jnp.int32(_NETWORKS))

    whitening = jax.lax.map(moments.compute_whitening_matrix, points)
    whitened = points @ whitening
    clusters, counts = proposals.propose_clusters(template, points, thresholds.cluster_separation)
    best = best.replace(decoders=clusters.decoders, codes=clusters.codes, has_clusters=counts > 1)

    type Carry = tuple[Array, DecoderSearchResult, DecoderCandidate]

    def run_stage(carry: Carry) -> Carry:
        """`pending` is a stage's default candidate: the clusters, and later the networks."""
        stage, best, pending = carry
        best, pending = apply_if(
            stage == _LINEARIZED_NETWORKS, lambda pair: train_networks(pair[0]), (best, pending)
        )

        def fit_discriminants(_: DecoderCandidate) -> DecoderCandidate:
            recluster = stage == _DISCRIMINANTS
            codes = jnp.where(recluster, best.codes, pending.codes)
            return proposals.propose_discriminants(
                template, objective, data, whitening, whitened, codes, recluster
            )

        candidate = apply_if(
            stage == _PREVIOUS, lambda _: DecoderCandidate.create(previous, data), pending
        )
        is_affine = (stage == _DISCRIMINANTS) | (stage == _LINEARIZED_NETWORKS)
        candidate = apply_if(is_affine, fit_discriminants, candidate)
        best = selector.compare_candidate(best, candidate, stage)
        stage = jnp.where(selector.is_sufficient(best, whitened, stage), _NETWORKS, stage)
        return stage + 1, best, pending

    # The clusters have no competitor in their own stage, which scores and tests them.
    initial = (jnp.int32(_CLUSTERS), best, clusters)
    return jax.lax.while_loop(lambda carry: carry[0] <= _NETWORKS, run_stage, initial)[1]
