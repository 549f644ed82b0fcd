"""From a data set to a layer policy: with decoders and a table, or with a network head."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp._utils.trees import make_stacked_zeros, set_entry, take
from jaxrl_bmdp.block import estimators
from jaxrl_bmdp.block.diagnostics import is_undersampled
from jaxrl_bmdp.block.layer_policies import LayerPolicy, NetworkLayerPolicy, TabularLayerPolicy
from jaxrl_bmdp.block.thresholds import Thresholds
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.core.status import Code, Status
from jaxrl_bmdp.core.tabular import argmax_with_tolerance
from jaxrl_bmdp.core.training import Training, fit_with_restarts
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.datasets import Dataset, ReturnDataset, mask_ended
from jaxrl_bmdp.representation.decoder import Decoder
from jaxrl_bmdp.representation.evidence import compute_log_bayes_factor, count_occurrences
from jaxrl_bmdp.representation.networks import ScaledNetwork, make_initializer
from jaxrl_bmdp.representation.objectives import (
    CheckedObjective,
    Contrastive,
    InverseKinematics,
    ReturnRegression,
    compute_label_loss,
)
from jaxrl_bmdp.representation.selection import DecoderSearchResult, select_decoders


class LayerFit(struct.PyTreeNode):
    """The solution of one regression.

    Attributes:
        policy: The best label for each observation and target.
        search: The decoders that were fitted, their codes and their evidence.
        undersampled: Whether there were too few rows for each label in each state.
        scores: `[n, targets]` the predicted score of the label that `policy` selects in each row,
            or 0 if its episode had ended.
    """

    policy: LayerPolicy
    search: DecoderSearchResult
    undersampled: Array
    scores: Array

    def flag_failures(self, status: Status, layer: Array) -> Status:
        """Records divergence and undersampling."""
        status = status.flag(self.search.diverged, Code.DIVERGED, layer)
        return status.flag(self.undersampled, Code.STALLED, layer)


@stored("block.tabular_function_class")
class TabularFunctionClass(struct.PyTreeNode):
    """The paper's classes Φ and F: decoders, and a table over their codes.

    Attributes:
        decoder: The network, from one observation to `[num_states]` logits.
        proposals: Whether affine decoders are tried before the network is trained.
        objective: What selects the decoders, or None for the regression's own loss.
    """

    num_states: int = struct.field(pytree_node=False)
    decoder: nn.Module = struct.field(pytree_node=False)
    training: Training
    proposals: bool = struct.field(pytree_node=False)
    thresholds: Thresholds = struct.field(pytree_node=False, default=Thresholds())
    objective: CheckedObjective | None = None

    def create_decoder(self, spec: jax.ShapeDtypeStruct) -> Decoder:
        """An initial decoder, with the shapes of a fitted one."""
        return Decoder.create((self.decoder,), spec, self.num_states)

    def create_policy(self, spec: jax.ShapeDtypeStruct, num_targets: int) -> LayerPolicy:
        """An initial layer policy, with the shapes of a fitted one."""
        labels = jnp.zeros((self.num_states, num_targets), jnp.int32)
        return TabularLayerPolicy(self.create_decoder(spec), labels)

    def fit_decoders(self, key: Array, data: Dataset, previous: Decoder) -> DecoderSearchResult:
        """Selects a decoder for each view of `data`, starting from the `previous` ones."""
        default = ReturnRegression() if isinstance(data, ReturnDataset) else InverseKinematics()
        search = select_decoders(
            key,
            CheckedObjective(default) if self.objective is None else self.objective,
            data,
            previous,
            training=self.training,
            thresholds=self.thresholds,
            use_proposals=self.proposals,
        )
        return search.replace(codes=data.mask_codes(search.codes))

    def _make_greedy_fit(
        self, search: DecoderSearchResult, scores: Array, data: Dataset
    ) -> LayerFit:
        """The fit whose policy maximises the `[codes, labels, targets]` scores over labels."""
        is_possible, codes = data.label_probabilities > 0, search.codes[0]
        scores = jnp.where(is_possible[:, None], scores, -jnp.inf)
        policy = TabularLayerPolicy(take(search.decoders, 0), argmax_with_tolerance(scores, 1))
        undersampled = is_undersampled(codes, self.num_states, is_possible.sum(), self.thresholds)
        return LayerFit(
            policy, search, undersampled, scores.max(1).at[codes].get(mode="fill", fill_value=0)
        )

    def fit_kinematics(
        self, key: Array, data: Dataset, previous: Decoder, on_target: Array | None = None
    ) -> LayerFit:
        """Fits the policy that makes each later code most likely.

        Args:
            on_target: `[n, J]` whether each of the J roll-out policies targets the code in which a
                row ended. None means that there is no roll-out.
        """
        search, size = self.fit_decoders(key, data, previous), self.num_states
        on_target = jnp.zeros((data.labels.size, 1), bool) if on_target is None else on_target
        counts = data.count_labels(search.codes)[:size].swapaxes(1, 2)
        counts = counts.reshape(size, on_target.shape[1], -1, data.num_outcomes)
        targeted = estimators.average_by_group(on_target, search.codes[1], size).T
        bonus = estimators.compute_rollout_bonus(
            counts[..., :size], targeted, self.thresholds.rollout_bonus
        )
        scores = estimators.estimate_arrival_probabilities(counts)[..., :size] * bonus
        return self._make_greedy_fit(search, scores.reshape(size, -1, size), data)

    def fit_values(
        self, key: Array, transitions: Dataset, returns: Array, previous: Decoder
    ) -> LayerFit:
        """Fits the policy that is greedy for the least-squares estimates of the `[n]` returns.

        With an objective, the decoders are fitted to the transitions, and otherwise to the returns.
        """
        data = transitions if self.objective else ReturnDataset.create(transitions, returns)
        search = self.fit_decoders(key, data, previous)
        cells = ((self.num_states, data.num_labels), search.codes[0], data.labels)
        counts, sums = count_occurrences(*cells), count_occurrences(*cells, weights=returns)
        means = jnp.where(counts > 0, sums / jnp.maximum(counts, 1), -jnp.inf)
        return self._make_greedy_fit(search, means[..., None], data)


@stored("block.neural_function_class")
class NeuralFunctionClass(TabularFunctionClass):
    """Appendix C's classes: for each target, a network reads the earlier observation directly.

    Attributes:
        head: The network, from one observation to a score for each label.
        standardize: Whether observations are centred and scaled first.
    """

    head: nn.Module = struct.field(pytree_node=False, kw_only=True)
    standardize: bool = struct.field(pytree_node=False, kw_only=True)

    def create_policy(self, spec: jax.ShapeDtypeStruct, num_targets: int) -> LayerPolicy:
        variables = jax.eval_shape(make_initializer(self.head, spec), jax.random.key(0))
        scaler = self.create_decoder(spec).scaler
        return NetworkLayerPolicy(self.head, scaler, make_stacked_zeros(variables, num_targets))

    def make_fit(
        self, data: Dataset, search: DecoderSearchResult, heads: PyTree, losses: Array
    ) -> LayerFit:
        """The fit whose policy has the variables `heads`, stacked by target."""
        head = ScaledNetwork.create(self.head, data.views[0], self.standardize)
        scores = jax.vmap(head.apply, in_axes=(0, None), out_axes=1)(heads, data.views[0]).max(-1)
        # There are no earlier codes to count rows by, so states are taken to be equally frequent.
        is_running = data.get_running_mask(0)
        codes = mask_ended(jnp.zeros_like(data.labels), is_running, 1)
        num_cells = (data.label_probabilities > 0).sum() * self.num_states
        return LayerFit(
            NetworkLayerPolicy(self.head, head.scaler, heads),
            search.replace(diverged=search.diverged | jnp.isinf(losses).any()),
            is_undersampled(codes, 1, num_cells, self.thresholds),
            mask_ended(scores.T, is_running, 0).T,
        )

    def fit_kinematics(
        self, key: Array, data: Dataset, previous: Decoder, on_target: Array | None = None
    ) -> LayerFit:
        """Minimises -log Σⱼ f(label | x, j) ψ(x')ⱼ over the heads f and the later decoder ψ.

        With an objective, ψ is trained on that objective first, and then held fixed.
        """
        head = ScaledNetwork.create(self.head, data.views[0], self.standardize)
        decoder = ScaledNetwork.create(self.decoder, data.views[1], self.standardize)
        search = self.fit_decoders(derive_keys(key, 0), data, previous) if self.objective else None
        size, later = self.num_states, data.views[1] if search is None else search.codes[1]

        def init(key: Array) -> PyTree:
            keys = derive_keys(key, 0, (size + 1,))
            return jax.vmap(head.init)(keys[1:]), None if search else decoder.init(keys[0])

        def compute_loss(params: PyTree, rows: PyTree) -> Array:
            (heads, variables), (earlier, later, labels) = params, rows
            logits = jnp.stack([head.apply(take(heads, j), earlier).T for j in range(size)], axis=1)
            if search is None:
                weights = jax.nn.softmax(decoder.apply(variables, later).T, axis=0)
            else:
                weights = jax.nn.one_hot(later, size, dtype=jnp.float32, axis=0)
            return compute_label_loss(logits, weights, labels)

        rows = data.select_running((data.views[0], later, data.labels), view=1)
        (heads, variables), loss = fit_with_restarts(key, compute_loss, init, rows, self.training)
        search = search or self.score_later_decoder(
            data, previous, decoder, variables, InverseKinematics()
        )
        return self.make_fit(data, search, heads, loss)

    def regress_head(self, key: Array, data: Dataset, targets: Array) -> tuple[PyTree, Array]:
        """The variables and loss of a head that predicts the `[n]` targets by least squares."""
        head = ScaledNetwork.create(self.head, data.views[0], self.standardize)

        def compute_loss(variables: PyTree, rows: PyTree) -> Array:
            obs, actions, targets = rows
            indicators = jax.nn.one_hot(actions, data.num_labels, dtype=jnp.float32)
            return (((head.apply(variables, obs) * indicators).sum(-1) - targets) ** 2).mean()

        rows = data.select_running((data.views[0], data.labels, targets))
        return fit_with_restarts(key, compute_loss, head.init, rows, self.training)

    def fit_values(
        self, key: Array, transitions: Dataset, returns: Array, previous: Decoder
    ) -> LayerFit:
        data = ReturnDataset.create(transitions, returns)
        variables, loss = self.regress_head(key, data, returns)
        codes = jnp.zeros_like(data.labels)[None]
        evidence = compute_log_bayes_factor(data.count_labels(codes), data.label_probabilities)
        search = DecoderSearchResult.create(previous, codes, evidence)
        return self.make_fit(data, search, jax.tree.map(lambda leaf: leaf[None], variables), loss)

    def score_later_decoder(
        self,
        data: Dataset,
        previous: Decoder,
        network: ScaledNetwork,
        variables: PyTree,
        objective: InverseKinematics | Contrastive,
    ) -> DecoderSearchResult:
        """The result of having trained a decoder for the later observation alone."""
        decoder = self.create_decoder(network.spec).replace(scaler=network.scaler)
        decoder = decoder.with_network(variables)
        codes = jnp.stack([jnp.zeros_like(data.labels), jax.vmap(decoder)(data.views[1])])
        # It may have been trained on every row, so each parameter is penalised by one nat.
        penalty = sum(leaf.size for leaf in jax.tree.leaves(variables))
        evidence = objective.compute_evidence(data.count_labels(codes), data.label_probabilities)
        return DecoderSearchResult.create(
            set_entry(previous, 1, decoder), data.mask_codes(codes), evidence - penalty
        )
