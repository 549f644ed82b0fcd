"""The episodes of one stage: plan, play until the next plan is due, count, and repeat."""

from jax import Array

from jaxrl_bmdp._utils.control_flow import apply_if, get_namespace, is_traced, run_while, to_host
from jaxrl_bmdp._utils.trees import copy_arrays, make_full
from jaxrl_bmdp.block.exploration import CheckedExploration
from jaxrl_bmdp.block.solve import collection
from jaxrl_bmdp.block.solve.buffer import count_episodes
from jaxrl_bmdp.block.solve.collection import Collection, ExplorationPlan, InverseSquareCounts
from jaxrl_bmdp.block.solve.estimation import (
    ModelEstimate,
    estimate_model,
    pool_layers,
)
from jaxrl_bmdp.block.solve.settings import SolveSettings
from jaxrl_bmdp.block.solve.state import SolveState, grow_tables
from jaxrl_bmdp.core.measurement import ReturnStatistics
from jaxrl_bmdp.core.protocols import Environment, Policy
from jaxrl_bmdp.core.status import Code


def open_collection(state: SolveState) -> Collection:
    """The parts of `state` that episodes are added to. They are donated, so they are not copies."""
    is_finite = make_full(state.buffer.episodes.codes.shape[1:], True, bool)
    return Collection(state.buffer, state.returns, is_finite)


def close_collection(state: SolveState, added: Collection) -> SolveState:
    """`state` with the `added` episodes. A plain call raises `ValueError` if any is not finite."""
    is_finite, count = to_host((added.is_finite, added.buffer.count))
    status = state.status.flag(~is_finite.all(), Code.NOT_FINITE, is_finite.argmin())
    status.raise_on_bad_input()
    return state.replace(episodes=count, status=status, buffer=added.buffer, returns=added.returns)


def begin_stage(state: SolveState) -> SolveState:
    """A state whose buffer and counts may be donated, and whose scalars are on the host."""
    buffer, counts = copy_arrays((state.buffer, state.tables.counts))
    scalars = ("step", "episodes", "status", "schedule", "assessment")
    return state.replace(
        buffer=buffer,
        tables=state.tables.replace(counts=counts),
        returns=ReturnStatistics.create(),
        **{name: to_host(getattr(state, name)) for name in scalars},
    )


def count_buffer(state: SolveState) -> SolveState:
    """Counts the steps of the buffer that are not yet counted. Outside `jit`, full tables grow."""
    tables, episodes = state.tables, state.buffer.episodes
    while True:
        encoder = tables.encoder.specialize()
        index, counts, codes, is_counted, fits = count_episodes(
            encoder.index, encoder.is_exact, tables.counts, episodes
        )
        episodes, fits = episodes.replace(codes=codes, is_counted=is_counted), to_host(fits)
        encoder = tables.encoder.replace(index=index or tables.encoder.index)
        tables = tables.replace(encoder=encoder, counts=counts)
        if is_traced(fits) or fits.all() or (larger := grow_tables(tables, *~fits)) is None:
            break
        tables = larger
    code = Code.TOO_FEW_STATES if is_traced(fits) else Code.UNBOUNDED_STATES
    status = state.status.flag(~fits.all(), code, -1)
    return state.replace(
        tables=tables, buffer=state.buffer.replace(episodes=episodes), status=status
    )


def plan_exploration(
    settings: SolveSettings, state: SolveState, estimate: ModelEstimate
) -> ExplorationPlan:
    """The plan for the next episodes of `state`."""
    exploration = settings.exploration or CheckedExploration(InverseSquareCounts())
    priority = settings.config.layer_priority
    return collection.plan_exploration(state.key, state.episodes, estimate, exploration, priority)


def collect_with_policy(
    settings: SolveSettings, state: SolveState, env: Environment, policy: Policy
) -> SolveState:
    """Plays `policy` until the schedule's target. The episodes get codes later."""
    batch_size = settings.get_batch_size(0)
    batch_count = (state.schedule.target - state.episodes) // batch_size
    added = open_collection(state)
    added = collection.play_policy(state.key, env, added, policy, batch_count, batch_size)
    return close_collection(state, added)


def collect_with_plans(
    settings: SolveSettings, state: SolveState, env: Environment, weights: Array
) -> SolveState:
    """Plays until the schedule's target. In a test, every episode follows the policy.

    Args:
        weights: `[H]` the weight of each layer's reward in the return.
    """
    config, schedule = settings.config, state.schedule

    def count_batches(state: SolveState) -> Array:
        batch_size = settings.get_batch_size(state.tables.encoder.capacity)
        return (schedule.target - state.episodes) // batch_size

    def play_until_next_plan(state: SolveState) -> SolveState:
        tables, batch_size = state.tables, settings.get_batch_size(state.tables.encoder.capacity)
        counts, encoder = tables.counts, tables.encoder.specialize()
        estimate = estimate_model(counts, pool_layers(counts), tables.is_layered, weights)
        plan = plan_exploration(settings, state, estimate)
        frontier, is_valid = to_host((plan.frontier, plan.is_valid))
        xp, is_explored = get_namespace((frontier, schedule)), frontier < config.max_frontier
        interval = is_explored * xp.int32(config.replanning_growth * xp.float32(state.episodes))
        batch_count = xp.minimum(interval // batch_size + 1, count_batches(state))
        batch_count = xp.int32(xp.where(schedule.is_testing, count_batches(state), batch_count))
        fraction = xp.float32(
            xp.where(schedule.is_testing, 1, schedule.planned_fraction * is_explored)
        )
        plans = (plan, tables.plans, fraction)
        added = open_collection(state)
        added = collection.play_plans(
            state.key, env, added, encoder, *plans, batch_count, batch_size
        )
        status = state.status.flag(~is_valid, Code.INVALID_PRIORITIES, -1)
        state = close_collection(state.replace(status=status), added)
        return apply_if(~schedule.is_testing, count_buffer, state)

    def is_unfinished(state: SolveState) -> Array:
        return (count_batches(state) > 0) & (state.status.ok | schedule.is_testing)

    return run_while(is_unfinished, play_until_next_plan, state)
