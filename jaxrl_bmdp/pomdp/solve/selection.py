"""The search over models: propose, fit, merge, and compare on held-out episodes."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import apply_if, run_while
from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.goodness_of_fit import FitTest, assess_predictions, predict_episodes
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.solve.buffer import Buffer, FoldSelection
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.solve.fitting import Fit, build_model, estimate_tables, run_stepwise_em
from jaxrl_bmdp.pomdp.solve.merging import merge_states
from jaxrl_bmdp.pomdp.solve.proposals import propose_fit

_SHARED, _PER_STEP, _SELECTED = range(3)
# The model that each round improves, and the rounds in which its proposal is a restart.
_KINDS = (_SHARED, _PER_STEP, _SELECTED, _SHARED, _SELECTED)
_RESTARTS = (0, 1, 11, 20)
_RESTART_PERIOD = 30
_ITERATIONS_AFTER_MERGE = 4


@stored("pomdp.solve.search")
class Search(struct.PyTreeNode):
    """The best stationary model and the best model for each step, of which one is `selected`."""

    selected: Fit
    alternative: Fit
    round_count: Array

    @classmethod
    def create(cls, fit: Fit) -> Search:
        """Starts both models from the stationary `fit`."""
        return cls(fit, fit.replace(is_shared=jnp.bool(False)), jnp.int32(0))


class _ScoredFit(struct.PyTreeNode):
    """A fit, its log likelihood on the held-out episodes, and its test on the latest ones."""

    fit: Fit
    log_likelihood: Array
    fit_test: FitTest


type _Ranking = tuple[_ScoredFit, _ScoredFit]


class _Round(struct.PyTreeNode):
    """The settings of one attempt to improve the selected model, or else the alternative."""

    key: Array
    is_alternative: Array
    is_restart: Array
    max_loss: Array


@jit
def _start_round(key: Array, is_shared: Array, index: Array, config: SolveConfig) -> _Round:
    kind = jnp.array(_KINDS)[index % len(_KINDS)]
    is_restart = (index % _RESTART_PERIOD == jnp.array(_RESTARTS)).any()
    key, (low, high) = derive_keys(key, index), config.merge_loss
    exponent = jax.random.uniform(make_philox_key(key, 1), (), jnp.float32)
    is_alternative = (kind != _SELECTED) & ((kind == _SHARED) != is_shared)
    return _Round(key, is_alternative, is_restart, jnp.float32(low * (high / low) ** exponent))


@jit
def _is_second_better(pair: _Ranking, config: SolveConfig) -> Array:
    first, second = (
        each.log_likelihood
        - config.state_penalty * each.fit.state_count
        + config.shared_bonus * each.fit.is_shared
        for each in pair
    )
    return second > first


def _swap_if(condition: Array, pair: _Ranking) -> _Ranking:
    return apply_if(condition, lambda pair: (pair[1], pair[0]), pair)


@jit
def assess_model(model: Model, buffer: Buffer, count: ArrayLike, config: SolveConfig) -> FitTest:
    """Tests `model` on the last `count` episodes, or `max_test_episodes` if those are fewer."""
    offsets = jnp.arange(min(config.max_test_episodes, buffer.capacity))
    episodes = buffer.episodes.replace(observations=buffer.symbols)
    episodes = take(episodes, (buffer.count - 1 - offsets) % buffer.capacity)
    predictions = predict_episodes(model, episodes)
    return assess_predictions(
        predictions, episodes, model.num_actions, offsets < count, config.fit_test
    )


def _fit_candidate(
    settings: _Round, proposal: Fit, data: FoldSelection, num_states: int, config: SolveConfig
) -> Fit:
    """Runs EM from `proposal`, and merges its states down to at most `num_states`."""
    scale = jnp.maximum(proposal.state_count / config.search_states, 1)

    def run_iterations(fit: Fit, iterations: ArrayLike) -> Fit:
        chunk_count = config.search_chunks * scale**0.5
        return run_stepwise_em(settings.key, fit, data, iterations, chunk_count, config)[0]

    def merge_and_fit(carry: tuple[Fit, Array]) -> tuple[Fit, Array]:
        fit, tables = carry[0], estimate_tables(carry[0], config)
        fit, has_merged = merge_states(fit, tables, data, settings.max_loss, num_states, config)
        return run_iterations(fit, _ITERATIONS_AFTER_MERGE), has_merged

    fit = run_iterations(proposal, config.search_iterations * scale)
    return run_while(lambda carry: carry[1], merge_and_fit, (fit, jnp.bool(True)))[0]


@jit
def _is_round_due(best: _ScoredFit, count: Array, episodes: Array, config: SolveConfig) -> Array:
    """Whether a stage that has had `count` rounds gets another."""
    usual_count = jnp.where(episodes < config.early_episodes, 2, 1)
    limit = jnp.where(best.fit_test.is_rejected, config.max_rounds, usual_count)
    limit = jnp.minimum(limit, config.search_entries // best.fit.counts.transitions.size)
    return count < jnp.maximum(limit, 1)


def search_models(
    key: Array, search: Search, buffer: Buffer, num_states: int, config: SolveConfig
) -> Search:
    """Runs one stage's rounds. There are more while the data reject the selected model."""
    training, held_out = buffer.split_folds()
    chunk_count = config.refit_chunks

    def score_fit(fit: Fit) -> _ScoredFit:
        fit = run_stepwise_em(key, fit, training, config.refit_iterations, chunk_count, config)[0]
        log_likelihood = run_stepwise_em(key, fit, held_out, 1, chunk_count, config)[1]
        model = build_model(estimate_tables(fit, config), num_states)
        return _ScoredFit(fit, log_likelihood, assess_model(model, buffer, buffer.size, config))

    def rank_fits(first: _ScoredFit, second: _ScoredFit) -> _Ranking:
        return _swap_if(_is_second_better((first, second), config), (first, second))

    def run_round(carry: tuple[_Ranking, Array]) -> tuple[_Ranking, Array]:
        ranking, index = carry
        settings = _start_round(key, ranking[0].fit.is_shared, index, config)
        current, other = _swap_if(settings.is_alternative, ranking)
        proposal = propose_fit(
            settings.key, current.fit, current.fit_test, settings.is_restart, config
        )
        candidate = score_fit(_fit_candidate(settings, proposal, training, num_states, config))
        return rank_fits(rank_fits(current, candidate)[0], other), index + 1

    def should_continue(carry: tuple[_Ranking, Array]) -> Array:
        return _is_round_due(carry[0][0], carry[1] - search.round_count, buffer.size, config)

    ranking = score_fit(search.selected), score_fit(search.alternative)
    ranking, round_count = run_while(should_continue, run_round, (ranking, search.round_count))
    return Search(ranking[0].fit, ranking[1].fit, round_count)
