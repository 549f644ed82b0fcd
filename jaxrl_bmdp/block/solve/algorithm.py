"""`solve`: explore, update one encoder and one sparse model, and bound the regret."""

import math
from typing import Unpack

import flax.linen as nn
import jax
import optax
from jax import Array

from jaxrl_bmdp._utils.control_flow import apply_if, is_traced
from jaxrl_bmdp.block.exploration import CheckedExploration, Exploration, check_exploration
from jaxrl_bmdp.block.solve.collection import InverseSquareCounts
from jaxrl_bmdp.block.solve.config import SolveConfig
from jaxrl_bmdp.block.solve.learning import learn_from_buffer
from jaxrl_bmdp.block.solve.settings import SolveSettings
from jaxrl_bmdp.block.solve.solution import Solution
from jaxrl_bmdp.block.solve.stage import collect_stage
from jaxrl_bmdp.block.solve.state import SolveState
from jaxrl_bmdp.block.solve.summary import build_solution, summarize_tables
from jaxrl_bmdp.block.solve.warm_start import apply_warm_start, check_warm_start
from jaxrl_bmdp.core import driver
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
        longest = self.get_buffer_capacity(get_observation_spec(env), env.horizon) // 4
        growing = math.log(self.episode_limit) / math.log1p(self.config.stage_growth / 4)
        return _SHORT_STAGES + int(growing) + self.episode_limit // longest

    def is_finished(self, state: SolveState) -> Array:
        return state.schedule.is_finished

    def init(self, key: Array, env: Environment) -> SolveState:
        spec = get_observation_spec(env)
        # Under `jit`, even a constant is traced.
        can_grow = not is_traced((key, env, self, jax.device_put(0)))
        sizes = self.get_table_sizes(spec, env.horizon, env.num_actions, can_grow)
        state = self.create_state(key, sizes, self.get_buffer_capacity(spec, env.horizon), can_grow)
        if self.warm_start is None:
            return state
        check_warm_start(self.warm_start, sizes)
        return apply_warm_start(self, state, env)

    def step(self, state: SolveState, env: Environment) -> SolveState:
        def run_stage(state: SolveState) -> SolveState:
            batch_size = self.get_batch_size(state.tables.encoder.capacity)
            exploration = self.exploration or CheckedExploration(InverseSquareCounts())
            state = collect_stage(state, env, exploration, self.config, batch_size)
            if not is_traced(state.status):
                state.status.raise_on_bad_input()
            return learn_from_buffer(self, state, get_discount(env), False)

        state = apply_if(~self.is_finished(state), run_stage, state)
        return state.replace(step=state.step + 1)

    def metrics(self, state: SolveState) -> dict[str, Array]:
        tables = state.tables
        sizes = {"codes": tables.encoder.code_count, "edges": tables.counts.edges.size}
        diagnostics = summarize_tables(tables, 1.0)[1]
        losses = {"log_loss": diagnostics.log_loss.mean(), "chance": diagnostics.chance.mean()}
        return (
            sizes
            | losses
            | {
                n: getattr(tables.assessment.bounds, n)
                for n in ("lower", "upper", "optimum", "regret")
            }
        )

    def result(self, state: SolveState, env: Environment) -> Solution:
        return build_solution(state, self.num_states, get_discount(env))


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
    them, and plans on the counted transitions until the bound on its regret is small.

    Args:
        num_states: A bound on the number of latent states in one layer. Under `jit` or `vmap`,
            where tables cannot grow, more than 63 states in all need it.
        episodes: A budget, which is never exceeded, and is used while uncertainty remains.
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
    if algorithm.episode_limit < (least := 2 * checked.num_actions):
        raise ValueError(
            f"episodes={episodes} is too few for {checked.num_actions} actions; "
            f"allow at least {least}, or pass episodes=None"
        )
    return driver.run(algorithm, key, env, **options)
