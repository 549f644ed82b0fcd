"""The data sets of n rows to which decoders are fitted.

If episodes can end, the observation of an ended episode is never read. Its code is `num_codes`, one
more than a decoder can give. A row that ended before its label is neither counted nor trained on.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.imputation import impute_rows
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.core.training import count_training_rows
from jaxrl_bmdp.representation.evidence import EPSILON, count_occurrences
from jaxrl_bmdp.representation.objectives import EncodedBatch


def mask_ended(values: Array, is_running: Array | None, fill_value: int) -> Array:
    """`values`, with `fill_value` where `is_running` is false. None means that all are running."""
    return values if is_running is None else jnp.where(is_running, values, fill_value)


def _impute_within_splits[T](rows: T, is_valid: Array | None) -> T:
    """`impute_rows`, such that no held-out row is a copy of a training row, or the reverse."""
    boundary = 0 if is_valid is None else count_training_rows(len(is_valid))
    return impute_rows(rows, is_valid, boundary=boundary)


class Dataset(struct.PyTreeNode):
    """Each row has a randomly drawn label, the observation before it and a later one.

    Attributes:
        views: `[V, n, ...]` the observations that get a decoder: the earlier, then the later.
        labels: `[n]` an action, possibly combined with a roll-out index.
        label_probabilities: `[L]` the distribution from which the labels were drawn.
        num_codes: The number of codes of each decoder (S).
        is_running: `[V, n]` whether each view's episode was running, if episodes can end.
    """

    views: Array
    labels: Array
    label_probabilities: Array
    num_codes: int = struct.field(pytree_node=False)
    is_running: Array | None = struct.field(default=None, kw_only=True)

    def exclude_ended(self, is_running: Array | None) -> Dataset:
        """This data set with that mask. Running observations overwrite the others in each view."""
        if is_running is None:
            return self
        views = jax.vmap(_impute_within_splits)(self.views, is_running)
        return self.replace(views=views, is_running=is_running)

    def get_running_mask(self, view: int | Array) -> Array | None:
        """`[n]` one view's row of `is_running`."""
        return None if self.is_running is None else self.is_running[view]

    def select_running[T](self, rows: T, view: int = 0) -> T:
        """`[n, ...]` training rows, in which those that are running in `view` replace the rest."""
        return _impute_within_splits(rows, self.get_running_mask(view))

    def mask_codes(self, codes: Array) -> Array:
        """The `[V, n]` decoded codes, with `num_codes` where the episode had ended."""
        return mask_ended(codes, self.is_running, self.num_codes)

    @property
    def num_outcomes(self) -> int:
        """K, the number of values that `mask_codes` can give."""
        return self.num_codes + (self.is_running is not None)

    @property
    def num_labels(self) -> int:
        return self.label_probabilities.size

    @property
    def targets(self) -> PyTree:
        """What `make_batch` needs of each row, besides its encodings."""
        return self.labels, self.get_running_mask(1)

    def make_batch(self, encodings: list[Array], targets: PyTree) -> EncodedBatch:
        """The input of an objective, from each view's `[B, S]` encodings and rows of `targets`."""
        (earlier, later), (labels, is_running) = encodings, targets
        if is_running is not None:
            has_ended = jnp.float32(~is_running[:, None])
            earlier = jnp.pad(earlier, ((0, 0), (0, 1)))
            later = jnp.concatenate([later * (1 - has_ended), has_ended], axis=1)
        return EncodedBatch(earlier, later, labels, self.label_probabilities)

    def pair_codes(self, codes: Array) -> Array:
        """`[2, n]` the earlier and the later code of each row, from the `[V, n]` decoded codes."""
        return self.mask_codes(codes)

    def count_labels(self, codes: Array, weights: Array | float = 1.0) -> Array:
        """`[K, K, L]` the number of rows with each pair of codes and each label."""
        shape = (self.num_outcomes, self.num_outcomes, self.num_labels)
        if self.is_running is not None:
            weights = jnp.where(self.is_running[0], weights, 0)
        return count_occurrences(shape, *self.pair_codes(codes), self.labels, weights=weights)


class ReturnDataset(Dataset):
    """A data set with one view, in which the return replaces the later observation.

    The later code is the return's bin, and the later encoding is the `[B, 1]` standardised return.

    Attributes:
        returns: `[n]` the return from the action on.
    """

    returns: Array

    @classmethod
    def create(cls, transitions: Dataset, returns: Array) -> ReturnDataset:
        """The rows of `transitions`, with `returns` in place of their later observations."""
        labels, probabilities = transitions.labels, transitions.label_probabilities
        views, is_running = jax.tree.map(
            lambda leaf: leaf[:1], (transitions.views, transitions.is_running)
        )
        returns, num_codes = transitions.select_running(returns), transitions.num_codes
        return cls(views, labels, probabilities, num_codes, returns, is_running=is_running)

    @property
    def targets(self) -> PyTree:
        deviation = jnp.maximum(self.returns.std(), EPSILON)
        return self.labels, (self.returns - self.returns.mean()) / deviation

    @property
    def return_bins(self) -> Array:
        """`[n]` which of S equally wide bins holds each return."""
        scaled = (self.returns - self.returns.min()) / jnp.maximum(jnp.ptp(self.returns), EPSILON)
        return jnp.minimum(scaled * self.num_codes, self.num_codes - 1).astype(jnp.int32)

    def make_batch(self, encodings: list[Array], targets: PyTree) -> EncodedBatch:
        labels, returns = targets
        earlier = jnp.pad(encodings[0], ((0, 0), (0, self.num_outcomes - self.num_codes)))
        return EncodedBatch(earlier, returns[:, None], labels, self.label_probabilities)

    def pair_codes(self, codes: Array) -> Array:
        return jnp.stack([self.mask_codes(codes)[0], self.return_bins])
