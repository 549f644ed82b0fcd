"""The checks behind the status of `etc`: of the data, and of the result on fresh episodes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.core.measurement import ReturnStatistics
from jaxrl_bmdp.core.status import Code, Status
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.pomdp.basis import OVERLAP_SAMPLE_COUNT
from jaxrl_bmdp.pomdp.embed_to_control.config import EtcConfig
from jaxrl_bmdp.pomdp.embed_to_control.results import EtcState
from jaxrl_bmdp.pomdp.embed_to_control.rewards import sum_discounts
from jaxrl_bmdp.pomdp.embed_to_control.windows import Windows
from jaxrl_bmdp.pomdp.goodness_of_fit import assess_model
from jaxrl_bmdp.pomdp.measurement import RewardScale, compare_returns, predict_returns
from jaxrl_bmdp.pomdp.model import Model


def check_episodes(status: Status, episodes: Trajectories, num_symbols: int) -> Status:
    """Flags values that are not finite, and integer observations that are out of range."""
    obs = episodes.observations
    has_invalid_reward = (~jnp.isfinite(episodes.rewards)).any(0)
    is_not_finite = (~jnp.isfinite(obs)).any((0, 2)) | jnp.append(has_invalid_reward, False)
    status = status.flag(is_not_finite.any(), Code.NOT_FINITE, is_not_finite.argmax())
    if jnp.issubdtype(obs.dtype, jnp.floating):
        return status
    is_out_of_range = ((obs < 0) | (obs >= num_symbols)).any((0, 2))
    return status.flag(is_out_of_range.any(), Code.OUT_OF_RANGE, is_out_of_range.argmax())


def exceeds_noise(
    loss: Array, noise: Array, iteration_count: Array, windows: Windows, config: EtcConfig
) -> Array:
    """Whether a Bellman `loss` is larger than sampling `noise` and the tolerance explain."""
    tolerance = config.fit_test.tolerance * windows.num_actions**windows.future
    limit = config.max_loss_ratio * noise + jnp.maximum(1 / jnp.sqrt(iteration_count), tolerance)
    return (iteration_count > 1) & (loss > limit)


def _is_model_rejected(
    model: Model, episodes: Trajectories, scale: RewardScale, config: EtcConfig
) -> Array:
    """Whether the history in fresh `episodes` predicts what `model` does not.

    A real observation is replaced by the index of the basis density that is highest there.
    """
    if (basis := model.basis) is None:
        symbols = episodes.observations[..., 0]
    else:
        symbols = basis.log_densities(episodes.observations).argmax(-1)
        sampled_symbols = basis.log_densities(basis.points(OVERLAP_SAMPLE_COUNT)).argmax(-1)
        model = model.seen_through(jax.nn.one_hot(sampled_symbols, len(basis.means)).mean(1))
    episodes = episodes.replace(observations=symbols)
    return assess_model(model, episodes, scale, config.fit_test).is_rejected


def assess_result(
    state: EtcState, scale: RewardScale, origin: Array, training_iterations: int, config: EtcConfig
) -> EtcState:
    """Tests the model, and measures its policy, on the episodes after `training_iterations`.

    Args:
        scale: That of the rewards, measured from `origin`.
    """
    windows, rows = state.confidence.windows, np.arange(len(state.data.actions))
    iterations, indices = np.divmod(rows, windows.count)
    is_fresh = iterations >= training_iterations
    is_on_policy = is_fresh & (indices < windows.count // 2)
    if not is_on_policy.any():
        return state.replace(status=state.status.flag(True, Code.STALLED, -1))
    # The episodes of the first layer's windows have uniform actions throughout.
    is_uniform = ~is_fresh & (indices < windows.count_per_layer)

    model, data = (
        state.representation.model,
        state.data.replace(rewards=state.data.rewards - origin),
    )
    model, offset = model.replace(rewards=model.rewards - origin), origin * sum_discounts(model)
    totals = (
        (data.rewards * model.discount ** jnp.arange(model.horizon)).sum(-1).astype(jnp.float32)
    )
    returns, uniform = (
        ReturnStatistics.create().add_returns(totals, mask) for mask in (is_on_policy, is_uniform)
    )
    scale = scale.replace(floor=jnp.asarray(state.confidence.reward_floor))
    error = scale.span * sum_discounts(model) / math.sqrt(training_iterations * windows.count)
    value = state.history.fitted_value[-1] - offset
    prediction = predict_returns(model, model.discount, value, error, scale)
    # The fitted model lacks the rewards that were not reached, which the confidence set allows for.
    optimum = jnp.maximum(prediction.optimum, state.history.optimistic_value[-1] - offset)
    comparison, is_worse = compare_returns(
        returns, uniform, prediction.replace(optimum=optimum), config.fit_test.tolerance
    )

    is_rejected = _is_model_rejected(model, take(data, rows[is_fresh]), scale, config)
    standard_error = jnp.hypot(returns.standard_error, uniform.standard_error)
    has_improved = returns.mean - uniform.mean > config.improvement_threshold * standard_error
    status = state.status.flag(is_rejected | comparison.is_contradicted, Code.CONTRADICTED, -1)
    status = status.flag(~has_improved, Code.STALLED, -1)
    status = status.flag(~comparison.is_confirmed, Code.UNCERTAIN, -1)
    bounds = jax.tree.map(lambda bound: jnp.float32(bound + offset), comparison.bounds)
    return state.replace(
        status=status,
        value_bounds=bounds.replace(regret=jnp.float32(comparison.bounds.regret)),
        is_worse_than_uniform=is_worse,
    )
