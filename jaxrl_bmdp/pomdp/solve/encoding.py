"""Maps observations to symbols and rewards to bins, and revises both as episodes arrive."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import apply_if
from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp._utils.trees import make_stacked_zeros
from jaxrl_bmdp.core.protocols import Policy, PyTree
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.measurement import RewardScale
from jaxrl_bmdp.pomdp.probability import einsum, normalise_rows
from jaxrl_bmdp.pomdp.solve.buffer import Buffer
from jaxrl_bmdp.pomdp.solve.fitting import Fit
from jaxrl_bmdp.pomdp.solve.selection import Search
from jaxrl_bmdp.pomdp.termination import get_live_mask, shift_ending_bins
from jaxrl_bmdp.representation.clustering import LinearClassifier, fit_kmeans
from jaxrl_bmdp.representation.evidence import count_occurrences
from jaxrl_bmdp.representation.indexing import KeyIndex, hash_array
from jaxrl_bmdp.representation.networks import convert_to_float

_CLUSTERING_SAMPLE_SIZE = 4096


def _flatten_observation(obs: Array) -> Array:
    return convert_to_float(obs).ravel()


@stored("pomdp.solve.symbol_encoder")
class SymbolEncoder(struct.PyTreeNode):
    """Maps one observation to one of O symbols, when called.

    Attributes:
        is_exact: Whether each distinct observation has its own symbol. An unseen one gets the last.
        index: The hashes of those observations.
        classifier: Otherwise, the cells of k-means.
        fitted_count: The number of episodes when the cells were last fitted.
    """

    is_exact: Array
    index: KeyIndex
    classifier: LinearClassifier
    fitted_count: Array

    @classmethod
    def create(cls, spec: jax.ShapeDtypeStruct, symbol_count: int) -> SymbolEncoder:
        """An encoder that has seen nothing, for observations like `spec`."""
        size = jax.eval_shape(_flatten_observation, spec).size
        classifier = LinearClassifier.create(size, symbol_count)
        return cls(jnp.bool(True), KeyIndex.create(symbol_count), classifier, jnp.int32(0))

    def __call__(self, obs: Array) -> Array:
        obs = jnp.asarray(obs)
        return jax.lax.cond(
            self.is_exact,
            lambda: self.index.find(hash_array(obs)) % self.index.capacity,
            lambda: self.classifier(_flatten_observation(obs)).argmax().astype(jnp.int32),
        )

    def update(self, key: Array, buffer: Buffer) -> SymbolEncoder:
        """Adds new observations while they fit. After that, clusters whenever the data double."""
        observations, is_live = buffer.episodes.observations, get_live_mask(buffer.episodes)

        def index_observations(encoder: SymbolEncoder) -> SymbolEncoder:
            hashes = jax.vmap(jax.vmap(hash_array))(observations)
            index, _, fits = encoder.index.insert(hashes, buffer.is_filled & is_live)
            return encoder.replace(index=index, is_exact=fits)

        def cluster_observations(encoder: SymbolEncoder) -> SymbolEncoder:
            limits = jnp.stack([buffer.size, observations.shape[1]])[:, None]
            shape, sample_key = (2, _CLUSTERING_SAMPLE_SIZE), make_philox_key(key, buffer.count + 1)
            rows, steps = jax.random.randint(sample_key, shape, 0, limits, jnp.int32)
            steps %= is_live.sum(1)[rows]
            points = jax.vmap(_flatten_observation)(observations[rows, steps])
            classifier = fit_kmeans(points, jnp.ones(len(points)), self.index.capacity)
            return encoder.replace(classifier=classifier, fitted_count=buffer.count)

        encoder = apply_if(self.is_exact, index_observations, self)
        is_due = ~encoder.is_exact & (buffer.count >= 2 * self.fitted_count)
        return apply_if(is_due, cluster_observations, encoder)


@stored("pomdp.solve.encoded_policy")
class EncodedPolicy(struct.PyTreeNode):
    """Passes the symbol of each observation to `policy`."""

    encoder: SymbolEncoder
    policy: Policy

    @property
    def horizon(self) -> int | None:
        return getattr(self.policy, "horizon", None)

    def init(self, key: Array) -> PyTree:
        return self.policy.init(key)

    def act(self, key: Array, memory: PyTree, obs: Array, layer: Array) -> tuple[Array, PyTree]:
        return self.policy.act(key, memory, self.encoder(obs), layer)


def compose_policy(encoder: SymbolEncoder | None, policy: Policy) -> Policy:
    """The policy on observations. Without an encoder, observations are symbols already."""
    return policy if encoder is None else EncodedPolicy(encoder, policy)


def assign_reward_bins(buffer: Buffer, floor: Array, bin_count: int) -> Array:
    """`[C, H]` bins by farthest-point sampling, so that a rare or distinct value has its own."""
    rewards = jnp.maximum(buffer.episodes.rewards, floor)

    def add_bin(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        bins, distances = carry
        new_distances = jnp.abs(rewards - rewards.ravel()[distances.argmax()]) * buffer.is_filled
        bins = jnp.where(new_distances < distances, index, bins).astype(jnp.int32)
        return bins, jnp.minimum(new_distances, distances)

    def has_remainder(carry: tuple[Array, tuple[Array, Array]]) -> Array:
        return (carry[0] < bin_count) & (carry[1][1].max() > 0)

    initial = make_stacked_zeros(buffer.reward_bins), jnp.full_like(rewards, jnp.inf)
    return jax.lax.while_loop(
        has_remainder, lambda carry: (carry[0] + 1, add_bin(*carry)), (jnp.int32(0), initial)
    )[1][0]


def encode_observations(encoder: SymbolEncoder | None, observations: Array) -> Array:
    """`[N, T]` the symbols of `[N, T, ...]` observations."""
    if encoder is None:
        return observations.reshape(observations.shape[:2]).astype(jnp.int32)
    return jax.vmap(jax.vmap(encoder))(observations)


@jit
def encode_buffer(
    key: Array,
    encoder: SymbolEncoder | None,
    buffer: Buffer,
    search: Search,
    scale: RewardScale,
    old_count: Array,
) -> tuple[SymbolEncoder | None, Buffer, Search]:
    """Recomputes all symbols and bins, and converts the counts of `search` to them.

    Args:
        old_count: The number of episodes that `buffer` had when it was last encoded.
    """
    was_encoded = buffer.is_filled & (buffer.ages[:, None] >= buffer.count - old_count)
    was_encoded &= get_live_mask(buffer.episodes)
    encoder = None if encoder is None else encoder.update(key, buffer)
    symbols = encode_observations(encoder, buffer.episodes.observations)
    bin_count = search.selected.counts.reward_bins.shape[-1] // (1 + buffer.can_end)
    bins = assign_reward_bins(buffer, scale.floor, bin_count)
    bins = shift_ending_bins(bins, buffer.episodes, bin_count)

    def convert_counts(counts: Array, old_labels: Array, new_labels: Array) -> Array:
        weights = jnp.float32(was_encoded[:, : old_labels.shape[1]])
        pairs = count_occurrences(counts.shape[-1:] * 2, old_labels, new_labels, weights=weights)
        return einsum("...o,op->...p", counts, normalise_rows(pairs))

    def convert_fit(fit: Fit) -> Fit:
        counts = fit.counts
        changes = {"reward_bins": convert_counts(counts.reward_bins, buffer.reward_bins, bins)}
        for name in () if encoder is None else ("first_emissions", "emissions"):
            changes[name] = convert_counts(getattr(counts, name), buffer.symbols, symbols)
        return fit.replace(counts=counts.replace(**changes))

    search = Search(
        convert_fit(search.selected), convert_fit(search.alternative), search.round_count
    )
    return encoder, buffer.replace(symbols=symbols, reward_bins=bins), search
