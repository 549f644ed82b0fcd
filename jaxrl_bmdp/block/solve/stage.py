"""The collection loop of one stage: plan, play a batch, count it, and repeat."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import apply_if
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp._utils.trees import make_stacked_zeros
from jaxrl_bmdp.block.exploration import CheckedExploration
from jaxrl_bmdp.block.solve.buffer import EncodedEpisodes, count_episodes
from jaxrl_bmdp.block.solve.collection import ExplorationPlan, collect_batch, plan_exploration
from jaxrl_bmdp.block.solve.config import SolveConfig
from jaxrl_bmdp.block.solve.state import SolveState
from jaxrl_bmdp.core.protocols import Environment, get_discount
from jaxrl_bmdp.core.status import Code
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.representation.indexing import ABSENT


class _Loop(struct.PyTreeNode):
    """The carry of the collection loop.

    Attributes:
        next_plan: The episode count at which `plan` is renewed.
        is_stored: Whether the latest batch fitted into the tables.
        policy_returns: `[2]` the sum and the number of the returns of the assessment's policy.
        return_range: `[2]` the lowest and the highest return of any episode.
    """

    state: SolveState
    plan: ExplorationPlan
    next_plan: Array
    is_stored: Array
    policy_returns: Array
    return_range: Array


def store_episodes(
    state: SolveState, played: Trajectories, episodes: EncodedEpisodes
) -> SolveState:
    """Appends a batch to the buffer, and adds it to the episode count."""
    is_finite = jnp.isfinite(played.observations).reshape(*episodes.codes.shape, -1).all((0, 2))
    is_finite &= jnp.append(jnp.isfinite(played.rewards).all(0), True)
    return state.replace(
        episodes=state.episodes + len(played.actions),
        status=state.status.flag(~is_finite.all(), Code.NOT_FINITE, is_finite.argmin()),
        buffer=state.buffer.append(played.observations, episodes),
    )


@jit(static_argnames=("config", "batch_size"))
def collect_stage(
    state: SolveState,
    env: Environment,
    exploration: CheckedExploration,
    config: SolveConfig,
    batch_size: int,
) -> SolveState:
    """Plays and counts batches until the schedule's target is reached, or a table is full."""
    assessment, schedule = state.tables.assessment, state.schedule
    discounts = jnp.float32(get_discount(env)) ** jnp.arange(env.horizon, dtype=jnp.float32)
    # The first stage only fills the buffer, from which the kind of encoder is then chosen.
    defers_counting = (state.step == 0) & (schedule.prior_episodes == 0)

    def make_plan(state: SolveState) -> tuple[ExplorationPlan, Array]:
        estimate = state.tables.counts.estimate_model(state.tables.is_layered)
        key = derive_keys(state.key, state.episodes, (2,))[0]
        plan = plan_exploration(key, estimate, exploration, config.layer_priority)
        interval = (plan.frontier < config.max_frontier) * config.replanning_growth * state.episodes
        return plan, state.episodes + jnp.int32(interval)

    def play_batch(loop: _Loop) -> _Loop:
        state, tables = loop.state, loop.state.tables
        is_due = state.episodes >= loop.next_plan
        plan, next_plan = apply_if(is_due, lambda _: make_plan(state), (loop.plan, loop.next_plan))
        # The episodes that follow fixed plans rotate, so that even and odd ones stay alike.
        ranks = (jnp.arange(batch_size) + state.episodes // batch_size) % batch_size
        planned = schedule.planned_fraction * batch_size * (plan.frontier < config.max_frontier)
        choices = jnp.where(ranks < planned, ranks % len(assessment.plans), ABSENT)
        key = derive_keys(state.key, state.episodes, (2,))[1]
        played, codes = collect_batch(key, env, tables.encoder, plan, assessment.plans, choices)

        episodes = EncodedEpisodes.create(played, codes)
        episodes = episodes.replace(is_pending=episodes.is_pending & ~defers_counting)
        encoder, counts, episodes, fits = count_episodes(tables.encoder, tables.counts, episodes)
        test_episodes = tables.assessment.test_episodes + (choices != ABSENT).sum(dtype=jnp.int32)
        tested = assessment.replace(test_episodes=test_episodes)
        state = state.replace(
            status=state.status.flag(~plan.is_valid, Code.INVALID_PRIORITIES, -1),
            tables=tables.replace(encoder=encoder, counts=counts, assessment=tested),
        )
        episodes = episodes.replace(is_pending=episodes.is_pending | defers_counting)
        returns, follows_policy = (played.rewards * discounts).sum(1), choices == 0
        sums = jnp.float32([returns.sum(where=follows_policy), follows_policy.sum()])
        extremes = jnp.append(returns, loop.return_range)
        return _Loop(
            state=store_episodes(state, played, episodes),
            plan=plan,
            next_plan=next_plan,
            is_stored=fits.all(),
            policy_returns=loop.policy_returns + sums,
            return_range=jnp.stack([extremes.min(), extremes.max()]),
        )

    def is_unfinished(loop: _Loop) -> Array:
        has_budget = loop.state.episodes + batch_size <= schedule.target
        return has_budget & loop.is_stored & loop.state.status.ok

    bounds = assessment.bounds
    no_plan = make_stacked_zeros(jax.eval_shape(make_plan, state)[0])
    no_returns = (jnp.zeros(2, jnp.float32), jnp.stack([bounds.lower, bounds.upper]))
    loop = _Loop(state, no_plan, state.episodes, jnp.bool(True), *no_returns)
    loop = jax.lax.while_loop(is_unfinished, play_batch, loop)
    total, count = loop.policy_returns
    margin = jnp.ptp(loop.return_range) * jnp.sqrt(config.log_bayes_factor / 2 / count)  # Hoeffding
    excess = jnp.where(count > 0, total / count + margin - bounds.lower, jnp.inf)
    return loop.state.replace(schedule=schedule.replace(return_excess=excess))
