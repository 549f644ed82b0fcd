"""The confidence set (4.4), with a term for unknown rewards."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp import operators
from jaxrl_bmdp.pomdp.basis import Basis
from jaxrl_bmdp.pomdp.embed_to_control.config import EtcConfig
from jaxrl_bmdp.pomdp.embed_to_control.densities import Estimates
from jaxrl_bmdp.pomdp.embed_to_control.windows import Windows
from jaxrl_bmdp.pomdp.matrices import get_layer
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.probability import einsum


@stored("pomdp.etc.losses")
class Losses(struct.PyTreeNode):
    """The terms of the confidence set, or their upper bounds.

    Attributes:
        start: `[1]` the L1 distance of b₁ from its estimate.
        bellman: `[H]` the loss (4.3).
        reward: `[H]` the L1 error of the rewards that U†X predicts, for the worst actions.
    """

    start: Array
    bellman: Array
    reward: Array

    def maximise_over_actions(self) -> Losses:
        """Reduces terms that have a last axis for the actions."""
        return jax.tree.map(lambda loss: loss.max(-1), self)


def _compute_truncated_inverse(forward: Array, psi: Array | None, tolerance: float) -> Array:
    """U†, with a differentiable cut-off of the Gram matrix's eigenvalues below `tolerance`.

    Without it, a model could pass mass to a near copy of a state, whose rewards and transitions
    the data would not constrain. Assumption 5.1 excludes such models.
    """
    if psi is not None:
        by_factor = einsum("pzs,qs->pzq", forward, psi)
        return einsum("qs,pqz->psz", psi, _compute_truncated_inverse(by_factor, None, tolerance))
    gram = einsum("pzs,pzt->pst", forward, forward)
    scale = jax.lax.stop_gradient(gram.max((1, 2), keepdims=True))
    gram /= scale
    regularised = einsum("psr,prt->pst", gram, gram) + tolerance**2 * jnp.eye(gram.shape[-1])
    return einsum("psr,prt,pzt->psz", jnp.linalg.inv(regularised), gram / scale, forward)


@stored("pomdp.etc.confidence_set")
class ConfidenceSet(struct.PyTreeNode):
    """The models whose `losses` are all within `radius`.

    Attributes:
        partition: For real observations, the densities over whose soft cells L1 norms are taken.
        rank_tolerance: See `EtcConfig`.
        reward_origin: The reward from which those in `estimates` are measured.
        reward_floor: The bound at which they were then clipped; see `RewardScale`.
    """

    estimates: Estimates
    radius: Losses
    partition: Basis | None
    windows: Windows
    rank_tolerance: float = struct.field(pytree_node=False, default=EtcConfig.rank_tolerance)
    reward_origin: Array | float = 0.0
    reward_floor: Array | float = -jnp.inf

    def discretise_model(self, model: Model) -> Model:
        """The model that emits the cells of `partition` instead of real observations."""
        if model.basis is None or self.partition is None:
            return model
        return model.seen_through(model.basis.overlap(self.partition))

    def compute_residual_norms(self, model: Model, psi: Array | None) -> tuple[Losses, Array]:
        """The losses of a discretised `model` by action sequence, and its `[H, A]` norms of U†.

        Its rewards must be measured from `reward_origin`.
        """
        windows, symbol_count = self.windows, self.windows.num_symbols
        future, past = windows.future, windows.past

        def compute_layer(layer: Array, estimates: Estimates) -> tuple[Array, ...]:
            before, after = operators.density_maps(
                estimates.densities,
                num_actions=windows.num_actions,
                num_observations=symbol_count,
                past=past,
            )
            forward = operators.forward_emission(model, layer, future=future)
            features = None if psi is None else psi[layer]
            inverse = _compute_truncated_inverse(forward, features, self.rank_tolerance)
            states = einsum("psz,pwz->pws", inverse, before)
            residuals = operators.propagate_states(model, layer, states, future=future) - after
            rewards = einsum(
                "puws,pso,as->upawo",
                states.reshape(len(states), -1, symbol_count**past, model.num_states),
                model.emission(layer),
                get_layer(model.rewards, layer),
            )
            first_estimate = before.sum((0, 1)) / windows.num_actions**past
            return (
                jnp.abs(einsum("zs,s->z", forward[0], model.start) - first_estimate).sum(),
                operators.integrate_residuals(residuals, past=past),
                jnp.abs(rewards.reshape(estimates.rewards.shape) - estimates.rewards).sum(-1),
                jnp.abs(inverse).sum(-2).max(-1),
            )

        layers = jnp.arange(windows.horizon)
        start, bellman, reward, inverse_norms = jax.vmap(compute_layer)(layers, self.estimates)
        return Losses(start[:1, None], bellman, reward), inverse_norms

    def compute_fitted_terms(
        self, model: Model, psi: Array | None, estimates: Estimates
    ) -> tuple[Losses, Array]:
        """The losses of `model` and its `[H]` norms of U†, under each of stacked `estimates`."""
        model = self.discretise_model(model)
        terms = jax.lax.map(
            lambda each: self.replace(estimates=each).compute_residual_norms(model, psi), estimates
        )
        return jax.tree.map(lambda term: term.max(-1), terms)

    @jit
    def losses(self, model: Model, psi: Array | None = None) -> Losses:
        """The losses of any model of the environment, whatever its states.

        Args:
            psi: `[H + 1, d, S]` the features with which U is inverted, for a low-rank model.
        """
        model, windows = self.discretise_model(model), self.windows
        sizes = model.horizon, model.num_actions, model.num_observations
        if sizes != (expected := (windows.horizon, windows.num_actions, windows.num_symbols)):
            raise ValueError(
                f"model has (horizon, actions, observations) = {sizes}, but the data {expected}"
            )
        model = model.replace(
            rewards=jnp.maximum(model.rewards - self.reward_origin, self.reward_floor)
        )
        return self.compute_residual_norms(model, psi)[0].maximise_over_actions()

    def contains(self, model: Model, psi: Array | None = None) -> Array:
        """Whether `model` is in the set."""
        is_within = jax.tree.map(jnp.less_equal, self.losses(model, psi), self.radius)
        return jnp.concatenate(jax.tree.leaves(is_within)).all()
