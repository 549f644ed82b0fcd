"""The basis densities from which real observations are sampled."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp.core.validation import check_index
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.probability import normalise_rows

OVERLAP_SAMPLE_COUNT = 1024


@stored("pomdp.basis")
class Basis(struct.PyTreeNode):
    """C densities of an observation. Methods take observations flattened to D entries.

    Attributes:
        means: `[C, ...]`, each shaped like an observation.
        scales: `[C, ...]` the standard deviations.
    """

    means: Array
    scales: Array

    @property
    def flat(self) -> tuple[Array, Array]:
        """The means and scales, each `[C, D]`."""
        size = len(self.means)
        return jnp.reshape(self.means, (size, -1)), jnp.reshape(self.scales, (size, -1))

    def sample(self, key: Array, index: Array) -> Array:
        """One observation from density `index`."""
        raise NotImplementedError

    def log_densities(self, obs: Array) -> Array:
        """`[..., C]` the log of each density at `[..., D]` observations."""
        raise NotImplementedError

    def points(self, count: int) -> Array:
        """`[C, count, D]` fixed samples from each density."""
        raise NotImplementedError

    def cells(self, obs: Array) -> Array:
        """`[..., C]` each density's responsibility for `[..., D]` observations."""
        return jax.nn.softmax(self.log_densities(obs))

    def overlap(self, partition: Basis) -> Array:
        """`[C, C']` the mass that each density puts in each of the `cells` of `partition`."""
        return partition.cells(self.points(OVERLAP_SAMPLE_COUNT)).mean(1)

    def quantised(self, count: int) -> Array:
        """`[C, C count]` each density as importance weights on the `points` of them all."""
        responsibilities = self.cells(self.points(count))
        return normalise_rows(responsibilities.reshape(-1, responsibilities.shape[-1]).T)


@stored("pomdp.rings")
class Rings(Basis):
    """Concentric rings in the plane: the angle is uniform, and the radius is log-normal.

    Attributes:
        radii: `[C]` the median radii.
        log_width: The standard deviation of the log radius.
    """

    radii: Array
    log_width: float

    @classmethod
    def create(cls, radii: Array, log_width: float) -> Rings:
        """Computes `means` and `scales` from the other fields."""
        scales = jnp.tile(radii[:, None], 2) * math.exp(log_width**2) / math.sqrt(2)
        return cls(jnp.zeros_like(scales), scales, radii, log_width)

    def _transform_noise(self, radius: Array, noise: Array) -> Array:
        """Maps `[..., 3]` standard normal `noise` to points on the ring of the given `radius`."""
        directions = noise[..., :2] / jnp.linalg.norm(noise[..., :2], axis=-1, keepdims=True)
        return radius * jnp.exp(self.log_width * noise[..., 2:]) * directions

    def sample(self, key: Array, index: Array) -> Array:
        check_index("index", index, len(self.radii))
        radius = jnp.asarray(self.radii)[index]
        return self._transform_noise(radius, jax.random.normal(key, (3,), radius.dtype))

    def log_densities(self, obs: Array) -> Array:
        log_radii = jnp.log((obs**2).sum(-1, keepdims=True) + 1e-30) / 2
        distances = ((log_radii - jnp.log(self.radii)) / self.log_width) ** 2
        return -distances / 2 - 2 * log_radii - jnp.log(self.log_width * (2 * math.pi) ** 1.5)

    def points(self, count: int) -> Array:
        noise = jnp.asarray(np.random.default_rng(0).normal(size=(len(self.radii), count, 3)))
        return self._transform_noise(jnp.reshape(self.radii, (-1, 1, 1)), noise)
