"""Gaussian basis densities."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bmdp.core.validation import check_index
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.basis import Basis


@stored("pomdp.gaussians")
class Gaussians(Basis):
    """C Gaussian densities with independent entries. Methods take observations flattened to D.

    Attributes:
        means: `[C, ...]`, each shaped like an observation.
        scales: `[C, ...]` the standard deviations.
    """

    def sample(self, key: Array, index: Array) -> Array:
        """One observation from density `index`."""
        check_index("index", index, len(self.means))
        mean, scale = jnp.asarray(self.means)[index], jnp.asarray(self.scales)[index]
        return mean + scale * jax.random.normal(key, mean.shape, mean.dtype)

    def log_densities(self, obs: Array) -> Array:
        """`[..., C]` the log density of `[..., D]` observations under each Gaussian."""
        means, scales = self.flat
        if obs.shape[-1:] != means.shape[1:]:
            raise ValueError(
                f"obs must have a last axis of size {means.shape[1]}, but has {list(obs.shape)}"
            )
        distances = (((obs[..., None, :] - means) / scales) ** 2).sum(-1)
        return -distances / 2 - jnp.log(scales * math.sqrt(2 * math.pi)).sum(-1)

    def points(self, count: int) -> Array:
        """`[C, count, D]` fixed samples from each density, in antithetic pairs."""
        means, scales = self.flat
        noise = np.random.default_rng(0).normal(size=(len(means), count // 2, means.shape[1]))
        noise /= np.sqrt((noise**2).mean(1, keepdims=True))
        return means[:, None] + scales[:, None] * jnp.asarray(np.hstack([noise, -noise]))
