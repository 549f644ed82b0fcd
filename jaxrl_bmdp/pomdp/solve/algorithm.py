"""`pomdp.solve`: explore, fit a latent model by EM, search over its states, and plan."""

from typing import Unpack

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import apply_if, get_namespace, to_host
from jaxrl_bmdp.core import driver
from jaxrl_bmdp.core.protocols import Environment, get_discount
from jaxrl_bmdp.core.status import Code
from jaxrl_bmdp.core.validation import check_env, get_observation_spec
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.solve.buffer import BATCH_SIZE, Buffer
from jaxrl_bmdp.pomdp.solve.collection import collect_episodes
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.solve.encoding import SymbolEncoder, encode_buffer
from jaxrl_bmdp.pomdp.solve.exploration import make_exploration_policy, measure_rewards
from jaxrl_bmdp.pomdp.solve.fitting import SAMPLE_CHUNKS, Fit, run_stepwise_em
from jaxrl_bmdp.pomdp.solve.review import build_solution
from jaxrl_bmdp.pomdp.solve.selection import Search, search_models
from jaxrl_bmdp.pomdp.solve.sizes import Sizes, compute_sizes, is_scalar_integer
from jaxrl_bmdp.pomdp.solve.state import Solution, SolveState
from jaxrl_bmdp.pomdp.solve.warm_start import apply_warm_start, check_warm_start
from jaxrl_bmdp.pomdp.termination import can_end_early

_REWARD_BINS = 16


@stored("pomdp.solve.solve")
class Solve(struct.PyTreeNode):
    """The settings of `pomdp.solve`, with its `init` and `step`.

    Each step is one stage of episodes. The last stage's episodes only test the result.
    """

    episodes: int = struct.field(pytree_node=False)
    num_states: int | None = struct.field(pytree_node=False, default=None)
    num_observations: int | None = struct.field(pytree_node=False, default=None)
    config: SolveConfig = SolveConfig()
    warm_start: Solution | None = None

    def get_sizes(self, env: Environment) -> Sizes:
        """The checked static sizes of a run on `env`."""
        if self.warm_start is not None:
            check_warm_start(self.warm_start, env)
        return compute_sizes(
            env, self.episodes, self.num_states, self.num_observations, self.warm_start, self.config
        )

    def num_steps(self, env: Environment) -> int:
        return len(self.get_sizes(env).stage_batches)

    def init(self, key: Array, env: Environment) -> SolveState:
        return _create_state(self, key, check_env(env))

    def step(self, state: SolveState, env: Environment) -> SolveState:
        env = check_env(env)
        sizes, config, discount = self.get_sizes(env), self.config, get_discount(env)
        step, old_count = to_host(state.step), state.buffer.count
        xp, test_step = get_namespace(step), len(sizes.stage_batches) - 1

        def update_model(state: SolveState) -> SolveState:
            scale = measure_rewards(state.buffer, np.int32(0), env.num_actions, config)
            encoder, buffer, search = encode_buffer(
                state.key, state.encoder, state.buffer, state.search, scale, old_count
            )
            if encoder is not None and is_scalar_integer(get_observation_spec(env)):
                status = state.status.flag(~encoder.is_exact, Code.OUT_OF_RANGE, -1)
                state = state.replace(status=status)
            data = buffer.select_all(scale)
            search = search_models(state.key, search, data, sizes.num_states, config)
            # The model that is returned gets more iterations, on more chunks.
            is_last = step == test_step - 1
            effort = xp.where(is_last, 6, 1), xp.where(is_last, 8, 2) * SAMPLE_CHUNKS
            fit = run_stepwise_em(search.selected, data, *effort, config)[0]
            return state.replace(
                encoder=encoder, buffer=buffer, search=search.replace(selected=fit)
            )

        policy = make_exploration_policy(
            state.search.selected,
            state.buffer,
            discount,
            sizes.num_states,
            step == test_step,
            config,
        )
        episode_limits = BATCH_SIZE * xp.cumsum(xp.array(sizes.stage_batches), dtype=np.int32)
        state = collect_episodes(state, env, policy, episode_limits[step])
        state.status.raise_on_bad_input()
        return apply_if(step < test_step, update_model, state).replace(step=state.step + 1)

    def metrics(self, state: SolveState) -> dict[str, Array]:
        fit = state.search.selected
        return {
            "mean_return": state.mean_return,
            "states": fit.state_count,
            "stationary": fit.is_shared,
        }

    def result(self, state: SolveState, env: Environment) -> Solution:
        sizes = self.get_sizes(check_env(env))
        test_count = BATCH_SIZE * sizes.stage_batches[-1]
        return build_solution(state, get_discount(env), sizes.num_states, test_count, self.config)


@jit
def _create_state(algorithm: Solve, key: Array, env: Environment) -> SolveState:
    spec, sizes = get_observation_spec(env), algorithm.get_sizes(env)
    shape = env.horizon, env.num_actions, sizes.state_capacity, sizes.symbol_count
    can_end, bin_count = can_end_early(env), _REWARD_BINS * (1 + can_end_early(env))
    if earlier := algorithm.warm_start:
        can_end = earlier.buffer.can_end
        bin_count = earlier.search.selected.counts.reward_bins.shape[-1]
    state = SolveState.first(
        key,
        buffer=Buffer.create(spec, env.horizon, sizes.buffer_capacity, can_end),
        encoder=SymbolEncoder.create(spec, sizes.symbol_count) if sizes.has_encoder else None,
        search=Search.create(Fit.create(*shape, bin_count)),
        mean_return=jnp.float32(0),
    )
    return state if algorithm.warm_start is None else apply_warm_start(state, algorithm.warm_start)


def solve(
    key: Array,
    env: Environment,
    *,
    episodes: int,
    num_states: int | None = None,
    num_observations: int | None = None,
    warm_start: Solution | None = None,
    config: SolveConfig | None = None,
    **options: Unpack[driver.RunOptions],
) -> Solution:
    """Learns a latent model and a policy with memory. The default learner for POMDPs.

    It fits the model to whole episodes by EM, splits and merges its states, and explores the
    actions that it has tried least. The status is ok only if the model predicts fresh episodes,
    which also measure the policy's `value_bounds`.

    Args:
        episodes: The budget, which is used in full, rounded down to a multiple of 32.
        num_states: The most states of the model. By default 24 to 72, more for a larger budget.
        num_observations: For an integer observation, the size of its range, which by default is
            `env.num_observations`. For other observations, the number of clusters, by default 32.
        warm_start: An earlier `Solution` for the same environment, to continue from. `episodes`
            then counts only the new ones.
        config: The thresholds.
        **options: See `RunOptions`.
    """
    if not isinstance(config, SolveConfig | None):
        raise TypeError(f"config must be a pomdp.SolveConfig, not {type(config).__name__}")
    algorithm = Solve(episodes, num_states, num_observations, config or SolveConfig(), warm_start)
    return driver.run(algorithm, key, env, **options)
