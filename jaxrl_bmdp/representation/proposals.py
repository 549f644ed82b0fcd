"""Three generators of candidate decoders, from the cheapest to the most general.

Their argument `template` is a stack of one decoder for each of a data set's V views, with fitted
scalers and every other parameter at its initial value.
"""

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.scipy.special import xlogy

from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp._utils.trees import set_entry, take
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.core.training import Training, split_held_out, train_parameters
from jaxrl_bmdp.representation import moments
from jaxrl_bmdp.representation.clustering import LinearClassifier, find_clusters, fit_kmeans
from jaxrl_bmdp.representation.datasets import Dataset, mask_ended
from jaxrl_bmdp.representation.decoder import Decoder
from jaxrl_bmdp.representation.networks import make_initializer
from jaxrl_bmdp.representation.objectives import CheckedObjective


class DecoderCandidate(struct.PyTreeNode):
    """`[V]` decoders, and the `[V, n]` codes that they assign to the views of the data set."""

    decoders: Decoder
    codes: Array

    @classmethod
    def create(cls, decoders: Decoder, data: Dataset) -> DecoderCandidate:
        """Applies each decoder to its view."""
        pairs = (decoders, data.views)
        return cls(decoders, jax.lax.map(lambda pair: jax.vmap(pair[0])(pair[1]), pairs))


def _merge_codes(objective: CheckedObjective, data: Dataset, codes: Array, view: Array) -> Array:
    """`[S]` a relabelling of one view's codes, which merges pairs while the evidence increases."""
    size = data.num_outcomes

    def orient_counts(counts: Array) -> Array:
        """Swaps the axis of `view` with the first."""
        return jnp.where(view == 0, counts, counts.swapaxes(0, 1))

    def compute_log_likelihood(rows: Array) -> Array:
        totals = rows.sum(-1)
        return xlogy(rows, rows).sum(-1) - xlogy(totals, totals)

    def compute_evidence(counts: Array) -> Array:
        return objective.compute_evidence(orient_counts(counts), data.label_probabilities)

    def compute_costs(counts: Array, code: Array) -> Array:
        """`[S]` the log-likelihood that is lost by merging `code` with each code."""
        rows = counts.reshape(size, -1)
        separate = compute_log_likelihood(rows)
        return separate + separate[code] - compute_log_likelihood(rows + rows[code])

    def merge_closest(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        _, mapping, counts, costs = carry
        occupied = counts.any((1, 2)) & (identity < data.num_codes)
        candidates = jnp.where(jnp.triu(occupied & occupied[:, None], 1), costs, jnp.inf)
        kept, dropped = jnp.divmod(jnp.argmin(candidates).astype(jnp.int32), size)
        merged = counts.at[kept].add(counts[dropped]).at[dropped].set(0)
        before, after = jax.vmap(compute_evidence)(jnp.stack([counts, merged]))
        accepted = (occupied.sum() > 1) & (after >= before)
        changed = compute_costs(merged, kept)
        costs = costs.at[kept].set(changed).at[:, kept].set(changed)
        return accepted, jnp.where(accepted & (mapping == dropped), kept, mapping), merged, costs

    counts, identity = orient_counts(data.count_labels(codes)), jnp.arange(size, dtype=jnp.int32)
    costs = jax.lax.map(lambda code: compute_costs(counts, code), identity)
    initial: tuple[Array, ...] = (jnp.ones((), bool), identity, counts, costs)
    return jax.lax.while_loop(lambda carry: carry[0], merge_closest, initial)[1][: data.num_codes]


def propose_clusters(
    template: Decoder, points: Array, separation: float
) -> tuple[DecoderCandidate, Array]:
    """Decoders for the well-separated clusters of `[V, n, d]` points, and `[V]` their number."""
    weights, num_cells = jnp.ones(points.shape[1], jnp.float32), template.codes.shape[-1]
    clusters = jax.lax.map(lambda view: find_clusters(view, weights, num_cells, separation), points)
    logits = jax.vmap(LinearClassifier.__call__)(clusters.classifier, points)
    decoders = template.replace(classifier=clusters.classifier)
    return DecoderCandidate(decoders, logits.argmax(-1).astype(jnp.int32)), clusters.num_clusters


def propose_discriminants(
    template: Decoder,
    objective: CheckedObjective,
    data: Dataset,
    whitening: Array,
    whitened: Array,
    codes: Array,
    recluster: Array,
) -> DecoderCandidate:
    """Affine decoders that are invariant to distractors, fitted to the views in alternation.

    Args:
        whitening: `[V, d, k]` the maps that gave the `[V, n, k]` points `whitened`.
        codes: `[V, n]` the initial codes.
        recluster: Whether to replace a view's codes by k-means in the directions that depend on
            the label and the other code. Otherwise they are only refined.
    """
    size, num_views = data.num_codes, len(codes)

    def update_view(
        iteration: Array, carry: tuple[LinearClassifier, Array]
    ) -> tuple[LinearClassifier, Array]:
        classifiers, codes = carry
        view = (iteration + 1) % num_views
        points = whitened[view]
        groups = data.pair_codes(codes)[1 - view] * data.num_labels + data.labels
        num_groups = data.num_outcomes * data.num_labels
        groups = mask_ended(groups, data.get_running_mask(view), num_groups)
        projection = moments.compute_discriminant_projection(points, groups, num_groups)
        projected = points @ projection
        cells = fit_kmeans(projected, jnp.ones(len(points)), size)(projected).argmax(-1)
        codes = set_entry(codes, view, jnp.where(recluster, cells.astype(jnp.int32), codes[view]))
        merged = _merge_codes(objective, data, codes, view)[codes[view]]
        discriminant = moments.fit_linear_discriminant(points, merged, size)
        weights = whitening[view] @ discriminant.weights
        classifier = LinearClassifier(classifiers.origin[view], weights, discriminant.bias)
        codes = set_entry(codes, view, discriminant(points).argmax(-1).astype(jnp.int32))
        return set_entry(classifiers, view, classifier), codes

    classifiers, codes = jax.lax.fori_loop(
        0, num_views**2, update_view, (template.classifier, codes)
    )
    return DecoderCandidate(template.replace(classifier=classifiers), codes)


def propose_networks(
    key: Array,
    template: Decoder,
    objective: CheckedObjective,
    data: Dataset,
    previous: Decoder,
    training: Training,
) -> tuple[DecoderCandidate, Array]:
    """Networks trained on the objective's loss, and whether every restart diverged.

    The first restart is warm-started from the `previous` decoders, where those are networks. The
    restart with the lowest held-out loss is kept.
    """
    (module,), views = template.modules, data.views
    prepare_views = jax.vmap(
        lambda scaler, view: jax.vmap(lambda obs: scaler.prepare_input(module, obs))(view)
    )
    inputs = prepare_views(template.scaler, views).swapaxes(0, 1)
    training_rows, held_out_rows = split_held_out(data.select_running((inputs, data.targets)))
    init = make_initializer(module, jax.ShapeDtypeStruct(views.shape[2:], views.dtype))
    batch_key, init_key, objective_key = derive_keys(key, 0, (3,))

    def compute_loss(params: PyTree, rows: PyTree) -> Array:
        (networks, objective_params), (inputs, targets) = params, rows
        # The softmax is taken with the batch axis last, where a CPU vectorises it.
        apply = jax.vmap(module.apply, in_axes=(None, 0), out_axes=1)
        logits = [apply(network, inputs[:, view]) for view, network in enumerate(networks)]
        encodings = [jax.nn.softmax(jnp.asarray(each, jnp.float32), axis=0).T for each in logits]
        return objective.compute_loss(objective_params, data.make_batch(encodings, targets))

    def train_restart(restart: Array) -> tuple[PyTree, Array]:
        random = jax.vmap(init)(jax.random.split(make_philox_key(init_key, restart), len(views)))
        is_warm = (restart == 0) & previous.is_network
        initial = jax.vmap(optax.tree.where)(is_warm, previous.variables[0], random)
        params = (
            [take(initial, view) for view in range(len(views))],
            objective.init(derive_keys(objective_key, restart), data.num_outcomes, data.num_labels),
        )
        params = train_parameters(batch_key, compute_loss, params, training_rows, training)
        variables = jax.tree.map(lambda *leaves: jnp.stack(leaves), *params[0])
        return variables, compute_loss(params, held_out_rows)

    variables, losses = jax.vmap(train_restart)(jnp.arange(training.restarts))
    best = jnp.argmin(jnp.where(jnp.isfinite(losses), losses, jnp.inf))
    candidate = DecoderCandidate.create(template.with_network(take(variables, best)), data)
    if objective.has_evidence:
        cells, indices = candidate.codes, jnp.arange(len(views))
        mappings = jax.lax.map(lambda view: _merge_codes(objective, data, cells, view), indices)
        codes = jnp.take_along_axis(mappings, cells, axis=1)
        candidate = DecoderCandidate(candidate.decoders.replace(codes=mappings), codes)
    return candidate, ~jnp.isfinite(losses[best])
