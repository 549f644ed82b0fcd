"""The search over models: propose, fit, merge, and compare on held-out episodes."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import apply_if, get_namespace, run_while, to_host
from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.goodness_of_fit import FitTest, assess_model
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.solve.buffer import MAX_TEST_EPISODES, FoldSelection
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.solve.fitting import (
    SAMPLE_CHUNKS,
    Fit,
    build_model,
    estimate_tables,
    run_stepwise_em,
)
from jaxrl_bmdp.pomdp.solve.merging import merge_states
from jaxrl_bmdp.pomdp.solve.proposals import propose_fit

_SHARED, _PER_STEP, _SELECTED = range(3)
# The model that each round improves, and the rounds in which its proposal is a restart.
_KINDS = (_SHARED, _PER_STEP, _SELECTED, _SHARED, _SELECTED)
_RESTARTS = (0, 1, 11, 20)
_RESTART_PERIOD = 30
_ITERATIONS_AFTER_MERGE = 4
# The search runs the fit test often, so it leaves the long lags to the final one.
_SEARCH_LAG = 12
# A limit on a stage's proposals times the entries of the transition table.
_SEARCH_ENTRIES = 2**20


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
    """A fit, its penalized likelihood on the held-out episodes, and its test on the latest ones."""

    fit: Fit
    score: Array
    fit_test: FitTest


type _Ranking = tuple[_ScoredFit, _ScoredFit]


def _swap_if(condition: Array, pair: _Ranking) -> _Ranking:
    return apply_if(condition, lambda pair: (pair[1], pair[0]), pair)


def _rank_fits(first: _ScoredFit, second: _ScoredFit) -> _Ranking:
    return _swap_if(second.score > first.score, (first, second))


@jit
def assess_latest_episodes(
    model: Model, data: FoldSelection, count: ArrayLike, max_lag: ArrayLike, config: SolveConfig
) -> FitTest:
    """Tests `model` on the last `count` episodes, or `MAX_TEST_EPISODES` if those are fewer."""
    buffer = data.buffer
    ages = jnp.arange(min(MAX_TEST_EPISODES, buffer.capacity))
    episodes = buffer.episodes.replace(observations=buffer.symbols)
    episodes = take(episodes, (buffer.count - 1 - ages) % buffer.capacity)
    return assess_model(model, episodes, data.scale, config.fit_test, ages < count, max_lag)


def _fit_candidate(
    proposal: Fit, max_loss: Array, data: FoldSelection, num_states: int, config: SolveConfig
) -> Fit:
    """Runs EM from `proposal`, and merges its states down to at most `num_states`."""
    state_count = to_host(proposal.state_count)
    xp = get_namespace(state_count)
    # A proposal of over 16 states gets proportionally more iterations, on more chunks.
    scale = xp.maximum(state_count / 16, 1)

    def run_iterations(fit: Fit, iterations: ArrayLike) -> Fit:
        return run_stepwise_em(fit, data, iterations, 2 * scale**0.5, config)[0]

    def merge_and_fit(carry: tuple[Fit, Array]) -> tuple[Fit, Array]:
        fit, has_merged = merge_states(carry[0], data, max_loss, num_states, config)
        return run_iterations(fit, _ITERATIONS_AFTER_MERGE), has_merged

    fit = run_iterations(proposal, config.search_iterations * scale)
    return run_while(lambda carry: carry[1], merge_and_fit, (fit, xp.asarray(True)))[0]


def search_models(
    key: Array, search: Search, data: FoldSelection, num_states: int, config: SolveConfig
) -> Search:
    """Runs one stage's rounds. There are more while the data reject the selected model."""
    training, held_out = data.split_folds()
    first_index = to_host(search.round_count)
    xp = get_namespace((search, data, config))

    def score_fit(fit: Fit) -> _ScoredFit:
        fit = run_stepwise_em(fit, training, 2, SAMPLE_CHUNKS, config)[0]
        log_likelihood = run_stepwise_em(fit, held_out, 1, SAMPLE_CHUNKS, config)[1]
        model = build_model(estimate_tables(fit, config), num_states, data.buffer.can_end)
        fit_test = assess_latest_episodes(model, data, data.size, np.int32(_SEARCH_LAG), config)
        size = xp.float32(to_host(fit.state_count) + 4 * ~to_host(fit.is_shared))
        score = to_host(log_likelihood) - xp.float32(config.state_penalty) * size
        return _ScoredFit(fit, score, to_host(fit_test))

    def run_round(carry: tuple[_Ranking, Array]) -> tuple[_Ranking, Array]:
        ranking, index = carry
        kind, is_shared = xp.array(_KINDS)[index % len(_KINDS)], to_host(ranking[0].fit.is_shared)
        current, other = _swap_if((kind != _SELECTED) & ((kind == _SHARED) != is_shared), ranking)
        is_restart = (index % _RESTART_PERIOD == xp.array(_RESTARTS)).any()
        proposal = propose_fit(key, index, current.fit, current.fit_test, is_restart, config)
        candidate = score_fit(_fit_candidate(*proposal, training, num_states, config))
        return _rank_fits(_rank_fits(current, candidate)[0], other), index + 1

    def is_round_due(carry: tuple[_Ranking, Array]) -> Array:
        (best, _), index = carry
        # A second round is cheap while the data are few.
        usual_count = 1 + (held_out.chunk_count < SAMPLE_CHUNKS)
        limit = xp.where(best.fit_test.is_rejected, config.max_rounds, usual_count)
        limit = xp.minimum(limit, _SEARCH_ENTRIES // best.fit.counts.transitions.size)
        return index - first_index < xp.maximum(limit, 1)

    ranking = score_fit(search.selected), score_fit(search.alternative)
    ranking, round_count = run_while(is_round_due, run_round, (ranking, first_index))
    return Search(ranking[0].fit, ranking[1].fit, xp.asarray(round_count))
