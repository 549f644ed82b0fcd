"""The paper's two representations: the per-step feature, and the embedding of a history."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp import operators
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.probability import einsum, normalise_rows


@stored("pomdp.etc.factors")
class Factors(struct.PyTreeNode):
    """The factorisation of Assumption 3.1: the transitions of layer h are `phi[h] @ psi[h + 1]`.

    Attributes:
        phi: `[H, A, S, d]` the distribution of the bottleneck factor, given the action and state.
        psi: `[H + 1, d, S]` the distribution of a layer's state, given the factor before it.
    """

    phi: Array
    psi: Array


@stored("pomdp.etc.representation")
class Representation(struct.PyTreeNode):
    """What `etc` learned, as features. Both methods take one episode, as `Model.filter` does.

    Attributes:
        factors: `None` for a tabular model, whose φ is its transitions and whose ψ is the identity.
        future: The paper's k.
    """

    model: Model
    factors: Factors | None
    future: int = struct.field(pytree_node=False)

    @property
    def psi(self) -> Array | None:
        """ψ, or `None` for a tabular model."""
        return None if self.factors is None else self.factors.psi

    def compute_step_features(self, observations: Array, actions: Array) -> Array:
        """`[n, d]` φ(s, a) for each of the n `actions`, averaged over the belief in the state s."""
        beliefs = self.model.filter(observations, actions)[0][:-1]
        phi = self.model.transitions if self.factors is None else self.factors.phi
        rows = jnp.asarray(phi)[jnp.arange(len(beliefs)), jnp.asarray(actions, jnp.int32)]
        return einsum("ns,nsq->nq", beliefs, rows)

    def embed_history(self, observations: Array, actions: Array) -> Array:
        """`[n + 1, Z]` the embedding of the history up to each of the n + 1 `observations`.

        Row h is the product of h Bellman operators and b₁ (Lemma 3.8), conditioned on observation
        h. It holds the distribution of the future window's symbols, for each of its A^k actions.
        """
        model, future = self.model, self.future
        # The filter validates the arguments, and gives NaN for invalid ones that are traced.
        is_valid = ~jnp.isnan(model.filter(observations, actions)[1])
        observations = jnp.reshape(jnp.asarray(observations), (len(observations), -1))
        if model.basis is None:
            likelihoods = jax.nn.one_hot(observations[:, 0], model.num_observations)
        else:
            likelihoods = model.basis.cells(observations)
        sequence_count = model.num_actions**future

        def apply_operator(density: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
            layer, previous_action, action, likelihood = inputs
            by_symbol = density.reshape(sequence_count, model.num_observations, -1)
            embedding = (by_symbol * likelihood[:, None]).reshape(sequence_count, -1)
            propagated = operators.apply_bellman_operator(
                model,
                layer,
                jnp.tile(density, (model.num_actions, 1, 1)),
                future=future,
                features=None if self.psi is None else jnp.asarray(self.psi)[layer],
            )
            density = einsum("o,oz->z", likelihood, propagated[previous_action, 0, action])
            density = normalise_rows(jnp.maximum(density, 0).reshape(sequence_count, -1))
            return density.ravel(), normalise_rows(embedding).ravel()

        padded = jnp.pad(jnp.asarray(actions, jnp.int32), 1)
        inputs = jnp.arange(len(observations)), padded[:-1], padded[1:], likelihoods
        first = operators.first_density(model, future=future)
        return jnp.where(is_valid, jax.lax.scan(apply_operator, first, inputs)[1], jnp.nan)
