"""Embed to Control: Algorithms 1 and 2 of Wang, Cai, Yang and Wang (2022).

The two differ in their model class, and in estimating densities by an oracle or by counts.
"""

import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp._utils.trees import set_entry, take
from jaxrl_bmdp.core.measurement import ValueBounds
from jaxrl_bmdp.core.protocols import Environment, get_discount
from jaxrl_bmdp.core.status import Code
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.core.validation import get_observation_spec
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.embed_to_control import radius, rewards, search, validation
from jaxrl_bmdp.pomdp.embed_to_control.confidence import ConfidenceSet, Losses
from jaxrl_bmdp.pomdp.embed_to_control.config import EtcConfig
from jaxrl_bmdp.pomdp.embed_to_control.dataset import Dataset
from jaxrl_bmdp.pomdp.embed_to_control.densities import Estimates, estimate_densities
from jaxrl_bmdp.pomdp.embed_to_control.networks import Networks
from jaxrl_bmdp.pomdp.embed_to_control.neural import LowRankClass
from jaxrl_bmdp.pomdp.embed_to_control.oracles import ORACLES, Oracle
from jaxrl_bmdp.pomdp.embed_to_control.results import EtcResult, EtcState, History
from jaxrl_bmdp.pomdp.embed_to_control.tabular import TabularClass
from jaxrl_bmdp.pomdp.embed_to_control.windows import Windows, collect_episodes
from jaxrl_bmdp.pomdp.model import check_discount
from jaxrl_bmdp.pomdp.planning.finite_horizon import init_vectors
from jaxrl_bmdp.pomdp.policies import Mixture
from jaxrl_bmdp.pomdp.termination import can_end_early, merge_end_flags, replace_ended_observations

_GROWTH_FACTOR = 1.2
_MAX_GROWTH_STEPS = 30


def has_real_observations(env: Environment) -> bool:
    """Whether `env` needs the low-rank algorithm, and not the tabular one."""
    return jnp.issubdtype(get_observation_spec(env).dtype, jnp.floating)


def _make_infinite_bounds() -> ValueBounds:
    infinity = jnp.float32(jnp.inf)
    return ValueBounds(-infinity, infinity, infinity, infinity, is_measured=True)


@stored("pomdp.etc.algorithm")
class Etc(struct.PyTreeNode):
    """The settings of `etc`, and its compiled methods. A step is one round of iterations.

    The last step plays the result on fresh episodes, and sets the status.

    `etc` describes the settings, and checks them.

    Attributes:
        num_symbols: The number of integer observations, or of latent states for real ones.
        uniform: A baseline: reach every window by uniform actions, not the optimistic policy's.
    """

    num_states: int = struct.field(pytree_node=False)
    num_symbols: int = struct.field(pytree_node=False)
    episodes: int = struct.field(pytree_node=False)
    future: int = struct.field(pytree_node=False, default=1)
    past: int = struct.field(pytree_node=False, default=1)
    radius: str | float = struct.field(pytree_node=False, default="calibrated")
    oracle: Oracle = struct.field(pytree_node=False, default=ORACLES["likelihood"])
    optimism: float = 1.0
    uniform: bool = struct.field(pytree_node=False, default=False)
    reward: rewards.RewardFunction | None = struct.field(pytree_node=False, default=None)
    networks: Networks = struct.field(pytree_node=False, default=Networks())
    config: EtcConfig = struct.field(pytree_node=False, default=EtcConfig())

    def get_windows(self, env: Environment) -> Windows:
        return Windows(env.horizon, env.num_actions, self.num_symbols, self.future, self.past)

    def schedule(self, env: Environment) -> list[int]:
        """The number of iterations that are complete after each round. The test has the rest."""
        window_count, config = self.get_windows(env).count, self.config
        total = self.episodes // window_count
        reserve = min(config.test_fraction * total, config.max_test_episodes / window_count)
        limit = max(total - max(math.ceil(reserve), 1), 1)
        factor = max(_GROWTH_FACTOR, total ** (1 / _MAX_GROWTH_STEPS))
        counts = {math.ceil(total / factor**power) for power in range(_MAX_GROWTH_STEPS)} | {1}
        return [min(count, limit) for count in sorted(counts)]

    def num_steps(self, env: Environment) -> int:
        return len(self.schedule(env)) + 1

    def _get_model_class(self, env: Environment, discount: float, can_end: bool) -> Any:
        windows, spec = self.get_windows(env), get_observation_spec(env)
        if has_real_observations(env):
            spec = jax.ShapeDtypeStruct(spec.shape, jnp.float32)
            return LowRankClass(self.networks, windows, self.num_states, spec, discount, can_end)
        return TabularClass(windows, self.num_states, discount, can_end)

    def init(self, key: Array, env: Environment) -> EtcState:
        # A model's discount is static, while an environment may hold its own as a leaf.
        return self._init(key, env, check_discount(get_discount(env)))

    @jit(static_argnums=3)
    def _init(self, key: Array, env: Environment, discount: float) -> EtcState:
        horizon, can_end = env.horizon, can_end_early(env)
        windows = self.get_windows(env).replace(num_symbols=self.num_symbols + can_end)
        model_class = self._get_model_class(env, discount, can_end)
        fit = model_class.make_empty_fit()
        representation = model_class.get_representation(fit)
        model, capacity = representation.model, self.episodes // windows.count * windows.count
        obs_shape = capacity, horizon + 1, get_observation_spec(env).size
        data = Trajectories(
            jnp.zeros(obs_shape, jnp.int32 if model.basis is None else jnp.float32),
            jnp.zeros((capacity, horizon), jnp.int32),
            jnp.zeros((capacity, horizon), jnp.float32),
            jnp.zeros((capacity, horizon), bool) if can_end else None,
        )
        limits = Losses(*(jnp.full(size, jnp.inf, float) for size in (1, horizon, horizon)))
        policy = init_vectors(model, self.config.belief_points).get_policy(model)
        iterations = jnp.array(self.schedule(env), jnp.int32)
        metrics = jnp.zeros((5, len(iterations)))
        return EtcState.first(
            key,
            data=data,
            fit=fit,
            representation=representation,
            confidence=ConfidenceSet(
                Estimates.make_zeros(windows),
                limits,
                model.basis,
                windows,
                self.config.rank_tolerance,
                *jnp.float32([0, -jnp.inf]),
            ),
            policy=policy,
            optimistic_policies=jax.vmap(lambda _: policy)(iterations),
            history=History(iterations * windows.count, iterations, *metrics),
            value_bounds=_make_infinite_bounds(),
            is_worse_than_uniform=jnp.zeros((), bool),
        )

    @jit
    def step(self, state: EtcState, env: Environment) -> EtcState:
        key, collection_key, update_key = derive_keys(state.key, 0, (3,))
        is_test = state.step == self.num_steps(env) - 1
        # Lines 3 to 8: force every window of actions after the last optimistic policy.
        state = self._collect_iterations(collection_key, state, env, is_test)
        window_count = self.get_windows(env).count
        origin = rewards.choose_origin(state.data, window_count)
        data = state.data.replace(rewards=state.data.rewards - origin)
        sample_size = max(min(self.config.max_test_episodes, len(data.actions)), window_count)
        scale = rewards.measure_rewards(
            key, data, state.episodes, sample_size, state.policy, env.num_actions
        )
        state = jax.lax.cond(
            is_test,
            lambda: validation.assess_result(
                state, scale, origin, self.schedule(env)[-1], self.config
            ),
            lambda: self._update_policies(update_key, state, origin, scale.floor, env),
        )
        return state.replace(key=key, step=state.step + 1)

    def _update_policies(
        self, key: Array, state: EtcState, origin: Array, floor: Array, env: Environment
    ) -> EtcState:
        fit_key, oracle_key = derive_keys(key, 0, (2,))
        windows, index, data = state.confidence.windows, state.step, state.data
        iterations, can_end = state.history.iterations[index], data.terminated is not None
        model_class = self._get_model_class(env, state.representation.model.discount, can_end)
        data = data.replace(rewards=jnp.maximum(data.rewards - origin, floor))
        dataset = Dataset.create(data, state.episodes, env.num_actions, self.reward is None)

        # The maximum-likelihood model calibrates the radius, and is where the search starts.
        fit = model_class.refit(fit_key, state.fit, dataset)
        representation = model_class.get_representation(fit)
        space = model_class.make_search_space(fit, representation.model)
        space = self._add_rewards(space, dataset, origin, env)
        model, basis = space.fitted, space.fitted.basis

        # Lines 9 to 12: estimate the densities of the windows, and from them the confidence set.
        end_observation = windows.num_symbols - 1 if basis is None else basis.flat[0][-1]
        data = replace_ended_observations(data, end_observation)
        estimates = estimate_densities(oracle_key, data, iterations, windows, basis, self.oracle)
        confidence = state.confidence.replace(
            estimates=take(estimates, 0), partition=basis, reward_origin=origin, reward_floor=floor
        )
        losses, inverse_norms = confidence.compute_fitted_terms(
            model, representation.psi, estimates
        )
        fitted_terms = take((losses, inverse_norms), 0)
        limits = self._compute_radius(*fitted_terms, iterations, dataset, env)
        confidence = confidence.replace(radius=limits)

        # Line 13: plan on the model of highest value in the set.
        fitted, optimistic = search.maximise_value(
            space, confidence, fitted_terms, dataset, self.config
        )

        loss, empirical_loss, noise = losses.bellman.max(-1)
        is_last_round = index == len(state.history.iterations) - 1
        is_misfit = validation.exceeds_noise(
            empirical_loss, noise, iterations, windows, self.config
        )
        is_misfit &= is_last_round
        status = state.status.flag(~jnp.isfinite(loss), Code.DIVERGED, -1)
        offset = origin * rewards.sum_discounts(model)
        values = fitted.plan.value + offset, optimistic.plan.value + offset
        entry = History(state.episodes, iterations, loss, noise, limits.bellman.max(), *values)
        policy = optimistic.plan.get_policy(optimistic.model)
        return state.replace(
            status=status.flag(is_misfit, Code.WINDOW_TOO_SHORT, losses.bellman[1].argmax()),
            fit=fit,
            representation=representation.replace(
                model=model.replace(rewards=model.rewards + origin)
            ),
            confidence=confidence,
            policy=fitted.plan.get_policy(model),
            optimistic_policies=set_entry(state.optimistic_policies, index, policy),
            history=set_entry(state.history, index, entry),
        )

    def _collect_iterations(
        self, key: Array, state: EtcState, env: Environment, is_test: Array
    ) -> EtcState:
        """Plays the round's iterations, or in the test those of the fitted policy."""
        windows = self.get_windows(env)
        optimistic = take(state.optimistic_policies, jnp.maximum(state.step - 1, 0))
        roll_in = optax.tree.where(is_test, state.policy, optimistic)
        uses_roll_in = is_test | ((state.step > 0) & (not self.uniform))
        indices = jnp.where(is_test, windows.list_test_indices(), jnp.arange(windows.count))

        def run_iteration(iteration: Array, data: Trajectories) -> Trajectories:
            iteration_key = derive_keys(key, iteration)
            episodes = collect_episodes(iteration_key, env, roll_in, windows, indices, uses_roll_in)
            episodes = rewards.relabel_rewards(episodes, self.reward, get_observation_spec(env))
            return jax.tree.map(
                lambda buffer, rows: jax.lax.dynamic_update_slice_in_dim(
                    buffer, rows.astype(buffer.dtype), iteration * windows.count, 0
                ),
                data,
                merge_end_flags(episodes, data),
            )

        stop = jnp.append(state.history.iterations, self.episodes // windows.count)[state.step]
        data = jax.lax.fori_loop(state.episodes // windows.count, stop, run_iteration, state.data)
        status = validation.check_episodes(state.status, data, self.num_symbols)
        return state.replace(data=data, episodes=stop * windows.count, status=status)

    def _get_known_reward(
        self, dataset: Dataset, env: Environment
    ) -> rewards.RewardFunction | None:
        """The function from which every model's rewards follow, if there is one.

        A learned density has no mass far from the data, so with real observations the search must
        raise the rewards themselves. So it must if the end symbol replaces terminal observations.
        """
        is_known = not has_real_observations(env) and dataset.episodes.terminated is None
        return self.reward if is_known else None

    def _add_rewards(
        self, space: search.SearchSpace, dataset: Dataset, origin: Array, env: Environment
    ) -> search.SearchSpace:
        if reward := self._get_known_reward(dataset, env):
            symbols, spec = jnp.arange(self.num_symbols)[:, None], get_observation_spec(env)
            symbol_rewards = rewards.compute_rewards(reward, symbols, spec)
            return rewards.add_known_rewards(space, symbol_rewards - origin)
        limit = dataset.max_rewards.max() + self.config.reward_headroom * dataset.reward_span
        live_count = space.fitted.num_states - (dataset.episodes.terminated is not None)
        # An end state keeps its reward of 0.
        is_live = jnp.arange(space.fitted.num_states) < live_count
        return rewards.add_reward_offsets(space, limit * is_live)

    def _compute_radius(
        self, fitted: Losses, norms: Array, iterations: Array, dataset: Dataset, env: Environment
    ) -> Losses:
        windows, beta = self.get_windows(env), cast(Any, self.radius)
        reward_unit = dataset.reward_span
        if self.radius == "theorem":
            total, is_tabular = self.schedule(env)[-1], not has_real_observations(env)
            beta = radius.compute_theorem_constant(windows, norms.max(), total, is_tabular)
        if self.radius == "calibrated":
            limits = radius.calibrate_radius(fitted, iterations, reward_unit, windows, self.config)
        else:
            limits = radius.make_constant_radius(fitted, iterations, reward_unit, beta)
        limits = radius.scale_slack(limits, fitted, self.optimism)
        if self._get_known_reward(dataset, env):
            return limits.replace(reward=jnp.full_like(limits.reward, jnp.inf))
        return limits

    def metrics(self, state: EtcState) -> dict[str, Array]:
        latest = take(state.history, jnp.minimum(state.step, len(state.history.loss)) - 1)
        names = "loss", "noise", "radius", "fitted_value", "optimistic_value"
        return {name: getattr(latest, name) for name in names}

    @jit
    def result(self, state: EtcState, env: Environment) -> EtcResult:
        """The result so far, in float32. Each round's policy is weighted by its iterations."""
        iterations, representation = state.history.iterations, state.representation
        weights = jnp.diff(iterations, prepend=0) * (jnp.arange(len(iterations)) < state.step)
        uniform_actions = jnp.int32(state.is_worse_than_uniform * env.num_actions)
        result = EtcResult(
            episodes=state.episodes,
            status=state.status,
            policy=state.policy.replace(uniform_actions=uniform_actions),
            mixture=Mixture(state.optimistic_policies, weights / jnp.maximum(weights.sum(), 1)),
            model=representation.model,
            history=state.history,
            representation=representation,
            value_bounds=state.value_bounds,
        )
        return jax.tree.map(
            lambda leaf: leaf.astype(jnp.float32) if leaf.dtype.kind == "f" else leaf, result
        )
