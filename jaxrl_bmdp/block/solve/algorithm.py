"""`solve`: explore, update one encoder and one sparse model, and bound the regret."""

import math
from functools import partial
from typing import Unpack

import flax.linen as nn
import numpy as np
import optax
from jax import Array

from jaxrl_bmdp._utils.control_flow import apply_if, get_namespace, is_staging, is_traced, to_host
from jaxrl_bmdp.block.exploration import Exploration, check_exploration
from jaxrl_bmdp.block.solve import stage
from jaxrl_bmdp.block.solve.assessment import estimate_bounds
from jaxrl_bmdp.block.solve.config import SolveConfig
from jaxrl_bmdp.block.solve.learning import learn_from_buffer
from jaxrl_bmdp.block.solve.scheduling import conclude_test
from jaxrl_bmdp.block.solve.settings import MAX_EPISODES, SolveSettings
from jaxrl_bmdp.block.solve.solution import Solution
from jaxrl_bmdp.block.solve.state import SolveState
from jaxrl_bmdp.block.solve.summary import build_solution, compute_diagnostics
from jaxrl_bmdp.block.solve.warm_start import apply_warm_start, check_warm_start
from jaxrl_bmdp.core import driver
from jaxrl_bmdp.core.policies import Uniform
from jaxrl_bmdp.core.protocols import Environment, get_discount
from jaxrl_bmdp.core.validation import check_env, get_observation_spec
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.objectives import Objective

_SHORT_STAGES = 64  # Those at the start, and those that a full table cuts short.


@stored("solve.solve")
class Solve(SolveSettings):
    """The settings of `solve`, with its `init` and `step`. Each step is one stage of episodes.

    `num_steps` is an upper bound. Once `is_finished`, a step changes nothing but `state.step`.
    To run `step` under `jit`, run `init` under it too, which makes room for `num_states`.
    """

    def num_steps(self, env: Environment) -> int:
        if is_traced((self.episodes, self.config)):
            return MAX_EPISODES
        longest = self.get_buffer_capacity(get_observation_spec(env), env.horizon) // 4
        growing = math.log(self.episode_limit) / math.log1p(self.config.stage_growth / 4)
        return _SHORT_STAGES + int(growing) + self.episode_limit // longest

    def is_finished(self, state: SolveState) -> Array:
        return state.schedule.is_finished

    def init(self, key: Array, env: Environment) -> SolveState:
        spec, can_grow = (
            get_observation_spec(env),
            not (is_traced((key, env, self)) or is_staging()),
        )
        sizes = self.get_table_sizes(spec, env.horizon, env.num_actions, 0 if can_grow else None)
        state = self.create_state(key, sizes, self.get_buffer_capacity(spec, env.horizon))
        if self.warm_start is None:
            return state
        check_warm_start(self.warm_start, sizes)
        return apply_warm_start(self, state, env)

    def step(self, state: SolveState, env: Environment) -> SolveState:
        settings = self.replace(episodes=to_host(self.episodes), config=to_host(self.config))

        def play_uniformly(state: SolveState) -> SolveState:
            state = stage.collect_with_policy(settings, state, env, Uniform(env.num_actions))
            return state.replace(uniform_returns=state.returns)

        def play_plans(state: SolveState) -> SolveState:
            return stage.collect_with_plans(settings, state, env, _weigh_layers(state, env))

        def learn(state: SolveState) -> SolveState:
            return learn_from_buffer(settings, state, _weigh_layers(state, env))

        def run_stage(state: SolveState) -> SolveState:
            state = stage.begin_stage(state)
            state = apply_if(state.step == 0, play_uniformly, state)
            state = apply_if(state.step > 0, play_plans, state)
            state = apply_if(state.schedule.is_testing, partial(conclude_test, settings), state)
            return apply_if(~state.schedule.is_finished, learn, state)

        with np.errstate(all="ignore"):  # The bounds of an empty model are infinite.
            state = apply_if(~to_host(self.is_finished(state)), run_stage, state)
        return state.replace(step=state.step + 1)

    def metrics(self, state: SolveState) -> dict[str, Array]:
        """The bounds are the model's estimates, until the last test has measured the policy."""
        xp, tables = get_namespace(state), state.tables
        diagnostics = compute_diagnostics(tables.counts)
        bounds = estimate_bounds(state.assessment)
        return {
            "codes": tables.encoder.code_count,
            "edges": tables.counts.edges.size,
            "log_loss": diagnostics.log_loss.mean(),
            "chance": diagnostics.chance.mean(),
        } | {
            name: xp.where(
                self.is_finished(state), *(getattr(b, name) for b in (state.bounds, bounds))
            )
            for name in ("lower", "upper", "optimum", "regret")
        }

    def result(self, state: SolveState, env: Environment) -> Solution:
        return build_solution(state, self.num_states, _weigh_layers(state, env))


def _weigh_layers(state: SolveState, env: Environment) -> Array:
    """`[H]` the discount of each layer, times the probability that no truncation precedes it."""
    episodes = state.buffer.episodes
    lengths, terminated, discount = to_host(
        (episodes.lengths, episodes.terminated, get_discount(env))
    )
    xp, layers = get_namespace((lengths, discount)), np.arange(env.horizon, dtype=np.float32)
    weights = xp.float32(discount) ** layers
    if not getattr(env, "is_truncated", None):
        return weights
    truncations = ((lengths == layers[:, None]) & ~terminated).sum(1, dtype=np.float32)
    continuations = (lengths > layers[:, None]).sum(1, dtype=np.float32)
    return weights * xp.cumprod(1 - truncations / xp.maximum(truncations + continuations, 1))


def solve(
    key: Array,
    env: Environment,
    *,
    num_states: int | None = None,
    episodes: int | None = None,
    warm_start: Solution | None = None,
    objective: Objective | None = None,
    exploration: Exploration | None = None,
    decoder: nn.Module | None = None,
    optimizer: optax.GradientTransformation | None = None,
    proposals: bool | None = None,
    gradients: bool = True,
    multi_step: bool = True,
    share_layers: bool = True,
    config: SolveConfig | None = None,
    **options: Unpack[driver.RunOptions],
) -> Solution:
    """Learns an encoder, a latent model, a cover and a policy. The default learner.

    It plays whole episodes toward the actions that it has tried least, adds codes as it finds
    them, and plans on the counted transitions until the bound on its regret is small. Fresh
    episodes then measure the policy, and the status is ok only if the model predicted them.

    Args:
        num_states: A bound on the number of latent states in one layer. Under `jit` or `vmap`,
            where tables cannot grow, more than 63 states in all need it.
        episodes: A budget, which is never exceeded, and is used while uncertainty remains. It may
            be traced, if it is at least 128.
        warm_start: An earlier `Solution` for the same environment, to continue from. `episodes`
            then counts only the new ones.
        objective: The loss of the network, in place of multi-step inverse kinematics.
        exploration: The priority of an action given its visits, in place of 1 / (1 + visits)².
        decoder: A linen module from one observation to a vector, in place of the built-in network.
        optimizer: An optax optimizer for the network.
        proposals: Whether codes may come from the observations themselves, and not only from the
            network. By default they may, unless an objective is given.
        gradients: Whether to train the network where those codes may fall short.
        multi_step: Whether the network sees observations more than one step apart.
        share_layers: Whether layers share a code's dynamics until the data show a difference.
        config: The thresholds.
        **options: See `RunOptions`.

    >>> import jax
    >>> import jaxrl_bmdp as jb
    >>> env = jb.envs.comb_lock(jax.random.key(0), horizon=5)
    >>> solution = jb.solve(jax.random.key(1), env)
    >>> float(jb.evaluate(jax.random.key(2), env, solution.policy).mean_return)
    1.0
    """
    checked = check_env(env)
    algorithm = Solve(
        num_states=num_states,
        episodes=episodes,
        decoder=decoder,
        optimizer=optimizer,
        proposals=objective is None if proposals is None else bool(proposals),
        gradients=bool(gradients),
        multi_step=bool(multi_step),
        share_layers=bool(share_layers),
        config=config or SolveConfig(),
        objective=objective,
        exploration=check_exploration(exploration, (2, checked.num_actions)),
        warm_start=warm_start,
    ).check_options(get_observation_spec(checked))
    limit, least = algorithm.episode_limit, 2 * checked.num_actions
    if not is_traced(limit) and limit < least:
        raise ValueError(
            f"episodes={episodes} is too few for {checked.num_actions} actions; "
            f"allow at least {least}, or pass episodes=None"
        )
    return driver.run(algorithm, key, env, **options)
