"""Density oracles (Assumption 4.1), which estimate the density of a window of real observations."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient

from jaxrl_bmdp.core.training import Training, train_parameters
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.basis import OVERLAP_SAMPLE_COUNT, Basis
from jaxrl_bmdp.pomdp.embed_to_control.tensors import (
    compute_half_products,
    compute_moment,
    transform_axes,
)
from jaxrl_bmdp.pomdp.probability import TINY, einsum, normalise_rows


class Oracle(Protocol):
    """Fits a mixture of the products of W basis densities. It must be hashable and traceable."""

    def __call__(self, key: Array, basis: Basis, windows: Array, weights: Array) -> Array:
        """Returns the `[C^W]` mixture weights, with the first position varying slowest.

        Args:
            basis: The emission densities of the C latent states.
            windows: `[T, W, D]` samples of W observations each.
            weights: `[T]` each sample's weight. They sum to 1, and are 0 for rows not yet filled.
        """


@stored("pomdp.etc.maximum_likelihood")
@dataclasses.dataclass(frozen=True)
class MaximumLikelihood:
    """Maximises the likelihood of the samples, by `steps` of EM."""

    steps: int = 5

    def __call__(self, key: Array, basis: Basis, windows: Array, weights: Array) -> Array:
        left, right = compute_half_products(basis.cells(windows))

        def update_mixture(_: int, mixture: Array) -> Array:
            likelihoods = einsum("ti,ij,tj->t", left, mixture, right)
            return mixture * einsum("t,ti,tj->ij", weights / (likelihoods + TINY), left, right)

        uniform = jnp.ones((left.shape[-1], right.shape[-1]))
        return jax.lax.fori_loop(0, self.steps, update_mixture, uniform).ravel()


@stored("pomdp.etc.kernel_embedding")
@dataclasses.dataclass(frozen=True)
class KernelEmbedding:
    """Matches the samples' mean embedding in the RKHS of a Gaussian kernel, in closed form.

    The kernel compares the observations' vectors of responsibilities, and the embeddings are
    matched at the C one-hot vectors. The weights are a projection, so some may be negative.

    Attributes:
        bandwidth: The kernel's standard deviation.
        ridge: The regulariser, as a fraction of the variance of the basis densities' embeddings.
    """

    bandwidth: float = 1.0
    ridge: float = 1e-3

    def __call__(self, key: Array, basis: Basis, windows: Array, weights: Array) -> Array:
        def evaluate_kernel(obs: Array) -> Array:
            cells = basis.cells(obs)
            distances = (cells**2).sum(-1, keepdims=True) - 2 * cells + 1
            return jnp.exp(-distances / (2 * self.bandwidth**2))

        embeddings = evaluate_kernel(basis.points(OVERLAP_SAMPLE_COUNT)).mean(1)
        gram = einsum("cj,ej->ce", embeddings, embeddings)
        centred_diagonal = jnp.diag(gram) - gram.mean()
        ridge = (self.ridge * centred_diagonal.mean() + 1e-6) * jnp.eye(len(gram))
        projection = jnp.linalg.solve(gram + ridge, embeddings)
        return compute_moment(einsum("twj,cj->twc", evaluate_kernel(windows), projection), weights)


@stored("pomdp.etc.adversarial")
@dataclasses.dataclass(frozen=True)
class Adversarial:
    """Trains the mixture against a critic, on the objective of a GAN.

    The critic has one logit for each product of the basis's soft cells. Both players take `steps`
    simultaneous steps of optimistic Adam, at a rate that falls to 0.
    """

    steps: int = 30
    learning_rate: float = 0.1

    def __call__(self, key: Array, basis: Basis, windows: Array, weights: Array) -> Array:
        overlaps = jnp.tile(basis.overlap(basis), (windows.shape[1], 1, 1))

        def compute_loss(players: tuple[Array, Array], counts: Array) -> Array:
            generated = transform_axes(jax.nn.softmax(players[0]), overlaps)
            real, fake = jax.nn.log_sigmoid(players[1]), jax.nn.log_sigmoid(-players[1])
            critic_loss = -counts[0] * real - stop_gradient(generated) * fake
            return jnp.sum(generated * stop_gradient(fake) + critic_loss)

        counts = compute_moment(basis.cells(windows), weights)
        players = jnp.log(normalise_rows(counts) + 1e-6), jnp.zeros_like(counts)
        rate = optax.linear_schedule(self.learning_rate, 0.0, self.steps)
        training = Training(optax.optimistic_adam_v2(rate), self.steps, batch_size=1)
        return jax.nn.softmax(
            train_parameters(key, compute_loss, players, counts[None], training)[0]
        )


ORACLES: dict[str, Oracle] = {
    "likelihood": MaximumLikelihood(),
    "rkhs": KernelEmbedding(),
    "adversarial": Adversarial(),
}
