"""Objectives: the losses on which decoders are trained, and the protocol for a user's own."""

from typing import Any, Protocol

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.core.validation import make_jit_argument
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.evidence import EPSILON, compute_log_bayes_factor


class EncodedBatch(struct.PyTreeNode):
    """B transitions as an `Objective` receives them. Gradients flow through the encodings.

    In the MusIK family an encoding is a probability vector over K = `num_states` codes. If
    episodes can end, K is one more, and the last code is that of an episode that has ended.

    Attributes:
        earlier: `[B, K]` the encoding of the observation at which the label was drawn.
        later: `[B, K]` the encoding of a later observation of the same episode.
        labels: `[B]` the action. In `musik` it is `rollout_index * num_actions + action`.
        label_probabilities: `[L]` the distribution from which the labels were drawn.
    """

    earlier: Array
    later: Array
    labels: Array
    label_probabilities: Array


class Objective(Protocol):
    """A representation loss, minimised over its own parameters and the decoders together.

    It may also define `compute_evidence(counts, label_probabilities)`, which maps the `[K, K, L]`
    counts of (earlier code, later code, label) to a log Bayes factor in nats. Proposed decoders
    are compared by that method, so without it there are no proposals.
    """

    def init(self, key: Array, num_features: int, num_labels: int) -> PyTree:
        """Returns the objective's initial parameters, given K and L."""

    def compute_loss(self, params: PyTree, batch: EncodedBatch) -> Array:
        """Returns the mean loss of the batch, a scalar."""


def compute_label_loss(logits: Array, weights: Array, labels: Array) -> Array:
    """The inverse-kinematics loss: the mean of -log Σ_c weights[c] softmax(logits[:, c])[label].

    The batch axis is last, where a CPU vectorises it.

    Args:
        logits: `[L, C, B]` for each of C mixture components, or `[L, C, 1]` for a table.
        weights: `[C, B]` the probability of each component.
        labels: `[B]`.
    """
    indicators = jax.nn.one_hot(labels, len(logits), dtype=jnp.float32, axis=0)
    likelihoods = jnp.einsum("lcb,lb->cb", jax.nn.softmax(logits, axis=0), indicators)
    return -jnp.log((weights * likelihoods).sum(0) + EPSILON).mean()


def _sample_table(key: Array, *shape: int) -> Array:
    return 0.1 * jax.random.normal(make_philox_key(key), shape, jnp.float32)


@stored("representation.inverse_kinematics")
class InverseKinematics(struct.PyTreeNode):
    """MusIK's objective, -log f(label | earlier code, later code), where f is a table."""

    def init(self, key: Array, num_features: int, num_labels: int) -> Array:
        return _sample_table(key, num_labels, num_features, num_features)

    def compute_loss(self, params: Array, batch: EncodedBatch) -> Array:
        # Without this offset, the first code to learn the label frequencies would absorb every row.
        offset = jnp.log(batch.label_probabilities + EPSILON)
        logits = params.reshape(len(params), -1, 1) + offset[:, None, None]
        code_pairs = (batch.earlier.T[:, None] * batch.later.T).reshape(-1, len(batch.labels))
        return compute_label_loss(logits, code_pairs, batch.labels)

    def compute_evidence(self, counts: Array, label_probabilities: Array) -> Array:
        return compute_log_bayes_factor(counts, label_probabilities)


@stored("representation.contrastive")
class Contrastive(struct.PyTreeNode):
    """HOMER's objective: classify real transitions against ones with another row's later code.

    Attributes:
        conditional: Whether that other row has the same earlier code, so that only the effect of
            the label distinguishes the classes. The paper draws it from all rows, which rewards
            codes for anything predictable, including slowly changing distractors.
    """

    conditional: bool = struct.field(pytree_node=False, default=True)

    def init(self, key: Array, num_features: int, num_labels: int) -> Array:
        return _sample_table(key, num_labels, num_features, num_features)

    def _compute_negative_probabilities(self, joint: Array) -> Array:
        """`[1, K or 1, K]` the distribution of the negative later code, from `[L, K, K]` counts."""
        marginal = joint.sum(0 if self.conditional else (0, 1), keepdims=True)
        return marginal / (marginal.sum(2, keepdims=True) + 1e-6)

    def compute_loss(self, params: Array, batch: EncodedBatch) -> Array:
        indicators = jax.nn.one_hot(batch.labels, len(params), dtype=jnp.float32)
        counts = jnp.einsum("bl,zb,yb->lzy", indicators, batch.earlier.T, batch.later.T)
        # This is the exact expectation over negatives, in place of a sample of them.
        negatives = counts.sum(2, keepdims=True) * self._compute_negative_probabilities(counts)
        losses = counts * jax.nn.softplus(-params) + negatives * jax.nn.softplus(params)
        return losses.sum() / len(indicators)

    def compute_evidence(self, counts: Array, label_probabilities: Array) -> Array:
        counts = jnp.moveaxis(counts, 2, 0)
        null = jnp.broadcast_to(self._compute_negative_probabilities(counts)[0], counts.shape[1:])
        return jax.vmap(compute_log_bayes_factor, in_axes=(1, 0))(counts, null).sum()


class ReturnRegression(InverseKinematics):
    """PSDP's objective, the squared error of a table of action values, for a `ReturnDataset`."""

    def init(self, key: Array, num_features: int, num_labels: int) -> Array:
        return _sample_table(key, num_labels, num_features)

    def compute_loss(self, params: Array, batch: EncodedBatch) -> Array:
        values = params.T @ jax.nn.one_hot(batch.labels, len(params), dtype=jnp.float32, axis=0)
        return (batch.earlier.T * (values - batch.later.T) ** 2).sum(0).mean()


@stored("representation.checked_objective")
class CheckedObjective(struct.PyTreeNode):
    """An `Objective` that can be passed to `jit`, and whose outputs are shape-checked.

    Attributes:
        has_evidence: Whether the objective scores hard codes. If not, `compute_evidence` is that
            of inverse kinematics, which may set a run's status but must not select a decoder.
    """

    objective: Any
    has_evidence: bool = struct.field(pytree_node=False, default=True)

    def init(self, key: Array, num_features: int, num_labels: int) -> PyTree:
        return self.objective.init(key, num_features, num_labels)

    def compute_loss(self, params: PyTree, batch: EncodedBatch) -> Array:
        loss = self.objective.compute_loss(params, batch)
        check_shape("objective.compute_loss", loss, ())
        return jnp.asarray(loss, jnp.float32)

    def compute_evidence(self, counts: Array, label_probabilities: Array) -> Array:
        scorer = self.objective if self.has_evidence else InverseKinematics()
        evidence = scorer.compute_evidence(counts, label_probabilities)
        check_shape("objective.compute_evidence", evidence, ())
        return jnp.asarray(evidence, jnp.float32)


def check_shape(name: str, value: Any, shape: tuple[int, ...]) -> None:
    """Raises `ValueError` unless `value`, returned by the user's function `name`, has `shape`."""
    try:
        chex.assert_shape(jnp.asarray(value), shape)
    except (AssertionError, TypeError, ValueError) as error:
        actual = jax.tree.map(jnp.shape, value)
        message = f"{name} must return an array of shape {shape}, but returns {actual}"
        raise ValueError(message) from error


def check_methods(name: str, value: Any, *methods: str) -> None:
    """Raises `TypeError` unless the argument `name` is an instance with all of `methods`."""
    if isinstance(value, type) or not all(callable(getattr(value, m, None)) for m in methods):
        raise TypeError(
            f"{name} must be an instance with {' and '.join(f'`{m}`' for m in methods)}, "
            f"but is {value!r}"
        )


def _defines_evidence(objective: Any) -> bool:
    """False also where a subclass overrides the loss, which the inherited evidence then ignores."""
    for owner in (objective, *type(objective).__mro__):
        members = getattr(owner, "__dict__", {})
        if "compute_evidence" in members or "compute_loss" in members:
            return "compute_evidence" in members
    return False


def check_objective(objective: Any, num_features: int, num_labels: int) -> CheckedObjective:
    """Returns `objective` ready for `jit`, if it follows the protocol for these sizes."""
    check_methods("objective", objective, "init", "compute_loss")
    checked = CheckedObjective(make_jit_argument(objective), _defines_evidence(objective))

    def compute_example_loss() -> Array:
        features, labels = jnp.zeros((2, num_features), jnp.float32), jnp.zeros(2, jnp.int32)
        batch = EncodedBatch(features, features, labels, jnp.zeros(num_labels, jnp.float32))
        params = checked.init(jax.random.key(0), num_features, num_labels)
        return checked.compute_loss(params, batch)

    jax.eval_shape(compute_example_loss)
    return checked
