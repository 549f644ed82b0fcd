"""A known low-rank POMDP, whose states and observations are continuous."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.random import make_philox_key
from jaxrl_bmdp.core.validation import check_index
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.gaussians import Gaussians
from jaxrl_bmdp.pomdp.matrices import get_layer
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.probability import einsum, sample_index


@stored("pomdp.low_rank")
class LowRank(struct.PyTreeNode):
    """An environment that meets Assumption 3.1: P(s' | s, a) = ψ(s')ᵀ φ(s, a), with rank d.

    A state is a point, and is observed with Gaussian noise. The features and the rewards mix the
    rows of `moves` and `payoffs`, by the responsibility of each of `factors` for the state.
    L is the horizon, or 1 for an array that is the same at every step.

    Attributes:
        start: `[d]` the distribution of the first bottleneck factor.
        factors: ψ, the d densities of the state, with `[d, D]` means.
        moves: `[L, A, d, d]`, from which φ is mixed.
        payoffs: `[L, A, d]`.
        noise: The standard deviation of an observation about the state.
    """

    start: Array
    factors: Gaussians
    moves: Array
    payoffs: Array
    noise: float
    horizon: int = struct.field(pytree_node=False)

    @property
    def num_actions(self) -> int:
        return self.moves.shape[-3]

    def reset(self, key: Array) -> tuple[Array, tuple[Array, Array]]:
        obs, point = self._sample_state(key, self.start)
        return obs, (jnp.zeros((), jnp.int32), point)

    def step(
        self, key: Array, state: tuple[Array, Array], action: Array
    ) -> tuple[Array, tuple[Array, Array], Array]:
        check_index("action", action, self.num_actions)
        layer, point = state
        responsibilities = self.factors.cells(point)
        features = einsum("q,qr->r", responsibilities, get_layer(self.moves, layer)[action])
        reward = einsum("q,q->", responsibilities, get_layer(self.payoffs, layer)[action])
        obs, point = self._sample_state(key, features)
        return obs, (layer + 1, point), reward

    def _sample_state(self, key: Array, features: Array) -> tuple[Array, Array]:
        factor_key, point_key, noise_key = (make_philox_key(key, stream) for stream in range(3))
        point = self.factors.sample(point_key, sample_index(factor_key, features))
        return point + self.noise * jax.random.normal(noise_key, point.shape), point

    def discretised(self, nodes: int = 3) -> Model:
        """The `Model` whose states are Gauss-Hermite nodes, `nodes` to a factor and dimension.

        Its filter and likelihood approach the exact ones quickly as `nodes` grows.
        """
        means, scales = self.factors.flat
        rank, dimension = means.shape
        offsets, weights = np.polynomial.hermite_e.hermegauss(nodes)
        grid = np.array(list(itertools.product(range(nodes), repeat=dimension)))
        points = (means[:, None] + scales[:, None] * offsets[grid]).reshape(-1, dimension)
        node_weights = jnp.asarray(np.kron(np.eye(rank), (weights / weights.sum())[grid].prod(-1)))
        responsibilities, identity = self.factors.cells(points), jnp.eye(len(points))
        return Model(
            start=einsum("q,qs->s", self.start, node_weights),
            transitions=einsum("sq,laqr,rt->last", responsibilities, self.moves, node_weights),
            emissions=jnp.tile(identity, (1, self.num_actions, 1, 1)),
            first_emissions=identity,
            rewards=einsum("sq,laq->las", responsibilities, self.payoffs),
            basis=Gaussians(points, jnp.full_like(points, self.noise)),
            horizon=self.horizon,
        )

    def filter(self, observations: Array, actions: Array) -> tuple[Array, Array]:
        """`Model.filter` on the `discretised` model, with beliefs over the d factors."""
        beliefs, log_likelihood = self.discretised().filter(observations, actions)
        return beliefs.reshape(len(beliefs), len(self.start), -1).sum(-1), log_likelihood
