"""Exact quantities, by dynamic programming on a known latent model."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp.core.protocols import END_PREDICATES
from jaxrl_bmdp.core.tabular import LatentModel
from jaxrl_bmdp.envs.layered import BlockMDP


def get_latent_model(env: object) -> LatentModel:
    """The latent model of `env`, which may be such a model itself.

    If a `BlockMDP` has `is_terminal` or `is_truncated`, the states at which they hold are removed.
    """
    model = getattr(env, "model", env)
    if not isinstance(model, LatentModel):
        raise TypeError(
            f"env ({type(env).__name__}) has no known latent model; build it with envs.block_mdp"
        )
    predicates = [each for name in END_PREDICATES if (each := getattr(env, name, None))]
    if not (predicates and isinstance(env, BlockMDP)):
        return model
    _, first_state = env.reset(jax.random.key(0))

    def is_running(layer: Array, latent: Array) -> Array:
        state = first_state.replace(layer=layer, latent=latent)
        return ~jnp.stack([predicate(state) for predicate in predicates]).any()

    indices = jnp.indices((model.horizon + 1, model.num_states), jnp.int32)
    mask = jnp.float32(jax.vmap(jax.vmap(is_running))(*indices))
    transitions = model.transitions * mask[1:, None, None]
    return model.replace(start=model.start * mask[0], transitions=transitions)


def check_epsilon(epsilon: float) -> None:
    """Refuses a concrete `epsilon` that is not a probability."""
    if not is_traced(epsilon) and not 0 <= epsilon <= 1:
        raise ValueError(f"epsilon must be from 0 to 1, but is {epsilon}")


def optimal_value(env: BlockMDP | LatentModel) -> Array:
    """The highest expected return of any policy.

    >>> import jaxrl_bmdp as jb
    >>> round(float(optimal_value(jb.envs.comb_lock(jax.random.key(0), horizon=5, dense=True))), 4)
    1.4
    """
    return jax.jit(LatentModel.value)(get_latent_model(env))


def best_reach(env: BlockMDP | LatentModel) -> Array:
    """`[H, S]` the maximum over policies of the probability of each state of each layer."""
    return _compute_truncated_reach(get_latent_model(env), 0.0)


def truncated_reach(env: BlockMDP | LatentModel, *, epsilon: float) -> Array:
    """`[H, S]` the same for the truncated policy class of the MusIK paper's section 4.

    Its policies terminate in any state that the class reaches with probability below `epsilon`.
    By Lemma 4.2 this lowers no probability by more than `H * S * epsilon`.
    """
    check_epsilon(epsilon)
    return _compute_truncated_reach(get_latent_model(env), epsilon)


def reachable_set(env: BlockMDP | LatentModel, *, epsilon: float) -> Array:
    """`[H, S]` whether `truncated_reach` of each state is at least `epsilon`."""
    return truncated_reach(env, epsilon=epsilon) >= epsilon


@jax.jit
def _compute_truncated_reach(model: LatentModel, epsilon: float) -> Array:
    def truncate(model: LatentModel, layer: Array) -> tuple[LatentModel, Array]:
        probability = model.routes(layer)[1]
        is_reachable = (probability >= epsilon)[:, None, None]
        transitions = model.transitions.at[layer].multiply(is_reachable)
        return model.replace(transitions=transitions), probability

    return jax.lax.scan(truncate, model, jnp.arange(model.horizon))[1]
