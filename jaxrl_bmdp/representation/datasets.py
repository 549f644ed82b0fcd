"""The data sets of n rows to which decoders are fitted."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.representation.evidence import EPSILON, count_occurrences
from jaxrl_bmdp.representation.objectives import EncodedBatch


class Dataset(struct.PyTreeNode):
    """Each row has a randomly drawn label, the observation before it and a later one.

    Attributes:
        views: `[V, n, ...]` the observations that get a decoder: the earlier, then the later.
        labels: `[n]` an action, possibly combined with a roll-out index.
        label_probabilities: `[L]` the distribution from which the labels were drawn.
        num_codes: The number of codes of each decoder (S).
    """

    views: Array
    labels: Array
    label_probabilities: Array
    num_codes: int = struct.field(pytree_node=False)

    @property
    def num_labels(self) -> int:
        return self.label_probabilities.size

    @property
    def targets(self) -> PyTree:
        """What `make_batch` needs of each row, besides its encodings."""
        return self.labels

    def make_batch(self, encodings: list[Array], targets: PyTree) -> EncodedBatch:
        """The input of an objective, from each view's `[B, S]` encodings and rows of `targets`."""
        return EncodedBatch(encodings[0], encodings[1], targets, self.label_probabilities)

    def pair_codes(self, codes: Array) -> Array:
        """`[2, n]` the earlier and the later code of each row, from the `[V, n]` decoded codes."""
        return codes

    def count_labels(self, codes: Array, weights: Array | float = 1.0) -> Array:
        """`[S, S, L]` the number of rows with each pair of codes and each label."""
        shape = (self.num_codes, self.num_codes, self.num_labels)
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
        return cls(transitions.views[:1], labels, probabilities, transitions.num_codes, returns)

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
        return EncodedBatch(encodings[0], returns[:, None], labels, self.label_probabilities)

    def pair_codes(self, codes: Array) -> Array:
        return jnp.stack([codes[0], self.return_bins])
