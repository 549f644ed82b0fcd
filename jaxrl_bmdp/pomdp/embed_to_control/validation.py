"""The checks behind the status of `etc`: of the data, and of the result on fresh episodes."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp.core.status import Code, Status
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.pomdp.basis import OVERLAP_SAMPLE_COUNT
from jaxrl_bmdp.pomdp.embed_to_control.config import EtcConfig
from jaxrl_bmdp.pomdp.embed_to_control.windows import Windows
from jaxrl_bmdp.pomdp.goodness_of_fit import assess_predictions, predict_episodes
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


def _is_model_rejected(model: Model, episodes: Trajectories, config: EtcConfig) -> Array:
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
    predictions = predict_episodes(model, episodes)
    test = assess_predictions(predictions, episodes, model.num_actions, config=config.fit_test)
    return test.is_rejected


def _has_higher_return(
    rewards: Array, baseline_rewards: Array, discount: float, config: EtcConfig
) -> Array:
    """Welch's test of whether the return of `[..., H]` `rewards` exceeds the baseline's."""
    weights = discount ** jnp.arange(rewards.shape[-1])
    returns, baseline = ((each * weights).sum(-1).ravel() for each in (rewards, baseline_rewards))
    standard_error = jnp.sqrt(returns.var() / len(returns) + baseline.var() / len(baseline))
    # The second term keeps rounding error in constant returns from being significant.
    threshold = config.improvement_threshold * standard_error + 1e-5 * jnp.abs(baseline.mean())
    return returns.mean() - baseline.mean() > threshold


def assess_result(
    status: Status,
    model: Model,
    data: Trajectories,
    training_iterations: int,
    windows: Windows,
    config: EtcConfig,
) -> Status:
    """Tests `model` and its policy on the episodes of `data` after the `training_iterations`."""
    fresh = jax.tree.map(lambda leaf: leaf[training_iterations * windows.count :], data)
    if len(fresh.actions) < 2:
        return status.flag(True, Code.STALLED, -1)
    status = status.flag(_is_model_rejected(model, fresh, config), Code.CONTRADICTED, -1)
    rewards = data.rewards.reshape(-1, windows.count, windows.horizon)
    by_policy = rewards[training_iterations:, : windows.count // 2]
    # The episodes of the first layer's windows have uniform actions throughout.
    by_uniform = rewards[:training_iterations, : windows.count_per_layer]
    has_improved = _has_higher_return(by_policy, by_uniform, model.discount, config)
    return status.flag(~has_improved, Code.STALLED, -1)
