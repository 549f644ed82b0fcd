"""LSVI-UCB: optimistic least-squares value iteration.

On the true states it is a reference point. BRIEE is the same algorithm with learned features.
"""

from typing import Any, Self, Unpack

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp._utils.trees import make_stacked_zeros, take
from jaxrl_bmdp.block.baselines.linear_values import (
    FeatureMap,
    LinearValues,
    OneHotFeatures,
    solve_ridge,
)
from jaxrl_bmdp.block.diagnostics import LayerEvidence
from jaxrl_bmdp.block.exploration import CheckedExploration, Exploration, check_exploration
from jaxrl_bmdp.block.learner import check_thresholds
from jaxrl_bmdp.block.musik_tab import check_tabular
from jaxrl_bmdp.block.thresholds import Thresholds
from jaxrl_bmdp.core import driver, rollout
from jaxrl_bmdp.core.driver import RunOptions
from jaxrl_bmdp.core.policies import Uniform
from jaxrl_bmdp.core.protocols import END_PREDICATES, Environment, get_discount
from jaxrl_bmdp.core.results import PolicyResult, State
from jaxrl_bmdp.core.status import Code, Status
from jaxrl_bmdp.core.validation import check_env, check_size, get_observation_spec
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.evidence import compute_log_bayes_factor, count_occurrences

DEFAULT_BATCH = 20
DEFAULT_BONUS = 1.0
_MAX_BUFFER_ROWS = 10_000


@stored("block.replay_buffer")
class ReplayBuffer(struct.PyTreeNode):
    """The transitions of one layer, or of all layers stacked.

    Attributes:
        actions: The action, plus A if it ended the episode, or 2A if the episode had already ended.
            The observations of an ended episode are stored as zeros.
    """

    obs: Array
    actions: Array
    rewards: Array
    next_obs: Array

    @classmethod
    def create(
        cls, before: rollout.Episodes, actions: Array, after: rollout.Episodes, num_actions: int
    ) -> ReplayBuffer:
        """The rows for one step of a batch."""
        obs, next_obs = (
            jax.vmap(jnp.where)(each.is_running, each.obs, jnp.zeros_like(each.obs))
            for each in (before, after)
        )
        actions = jnp.where(after.is_running, actions, actions + num_actions)
        return cls(
            obs, jnp.where(before.is_running, actions, 2 * num_actions), after.reward, next_obs
        )

    def unpack_actions(self, is_filled: Array, num_actions: int) -> tuple[Array, Array, Array]:
        """The actions, whether each row is a step of an episode, and whether another follows it."""
        end_counts, actions = jnp.divmod(self.actions, num_actions)
        return actions, is_filled & (end_counts < 2), is_filled & (end_counts == 0)


class _GreedyThenUniform(struct.PyTreeNode):
    """Follows `values` up to the layer that the memory holds, and acts uniformly from there."""

    values: LinearValues

    def init(self, key: Array) -> Array:
        return jnp.zeros((), jnp.int32)

    def act(self, key: Array, memory: Array, obs: Array, layer: Array) -> tuple[Array, Array]:
        uniform, _ = Uniform(self.values.weights.shape[1]).act(key, (), obs, layer)
        return jnp.where(layer < memory, self.values.act(key, (), obs, layer)[0], uniform), memory


@stored("block.lsvi_state")
class LSVIState(State):
    """The state of LSVI-UCB.

    Attributes:
        buffers: `[H, capacity]` the latest transitions of each layer.
        values: The optimistic action values.
    """

    buffers: ReplayBuffer
    values: LinearValues


@stored("block.lsvi")
class LSVI(struct.PyTreeNode):
    """`lsvi_ucb` as an `init`/`step` pair. A `step` runs `batch` episodes a layer, and replans.

    Attributes:
        capacity: The rows of each layer's buffer, a multiple of `2 * batch`.
        iterations: The number of steps.
        uniform_iterations: The number of initial steps in which all actions are uniform.
        bonus: The factor on the optimistic bonus (alpha).
        optimistic_prior: Whether, during exploration, the ridge shrinks towards a layer's maximum
            target and not towards 0. Otherwise an untried action is worth one bonus, which is less
            than a long known path that collects a bonus at every layer.
        exploration: Replaces the elliptical bonus, unless it is None.
    """

    num_states: int = struct.field(pytree_node=False)
    batch: int = struct.field(pytree_node=False)
    capacity: int = struct.field(pytree_node=False)
    iterations: int
    uniform_iterations: int
    bonus: float | Array
    optimistic_prior: bool
    exploration: CheckedExploration | None = struct.field(kw_only=True, default=None)
    thresholds: Thresholds = struct.field(pytree_node=False, kw_only=True, default=Thresholds())

    @classmethod
    def create(
        cls,
        env: Environment,
        *,
        num_states: int,
        episodes: int,
        batch: int,
        bonus: float | Array,
        exploration: Exploration | None = None,
        thresholds: Thresholds | None = None,
        **fields: Any,
    ) -> Self:
        """Validates the settings, and takes as many iterations as `episodes` allows."""
        batch, num_states = check_size("batch", batch), check_size("num_states", num_states)
        if not (iterations := check_size("episodes", episodes) // (env.horizon * batch)):
            raise ValueError(
                f"episodes must be at least env.horizon * batch = {env.horizon * batch}, but is "
                f"{episodes}; raise episodes, or lower batch"
            )
        if not is_traced(bonus) and not 0 <= bonus < float("inf"):
            raise ValueError(f"bonus must be finite and at least 0, but is {bonus}")
        return cls(
            num_states=num_states,
            batch=batch,
            capacity=2 * batch * min(iterations, max(_MAX_BUFFER_ROWS // (2 * batch), 1)),
            iterations=iterations,
            uniform_iterations=1,
            bonus=jnp.float32(bonus),
            exploration=check_exploration(exploration, (num_states, env.num_actions)),
            thresholds=check_thresholds(thresholds),
            **fields,
        )

    def count_rows(self, steps: Array) -> Array:
        """The number of leading rows of each buffer that are filled after `steps` steps."""
        return jnp.minimum(2 * self.batch * steps, self.capacity)

    def create_features(self, spec: jax.ShapeDtypeStruct) -> FeatureMap:
        """One layer's initial features."""
        return OneHotFeatures(self.num_states)

    def update_features(self, key: Array, state: LSVIState) -> tuple[FeatureMap, Status]:
        """The features of all layers, stacked, for the buffers of `state`."""
        states = state.buffers.obs.reshape(len(state.buffers.obs), -1)
        invalid = ((states < 0) | (states >= self.num_states)).any(1)
        status = state.status.flag(invalid.any(), Code.OUT_OF_RANGE, invalid.argmax())
        return state.values.features, status

    def has_separated_codes(self, state: LSVIState) -> Array:
        """`[H]` whether different codes are known to be different states."""
        return jnp.ones(state.values.horizon, bool)

    def num_steps(self, env: Environment) -> int:
        return self.iterations

    @jit
    def init(self, key: Array, env: Environment) -> LSVIState:
        spec, shape = get_observation_spec(env), (env.num_actions, self.num_states)
        obs = jnp.zeros(spec.shape, spec.dtype)
        row = ReplayBuffer(obs, jnp.int32(0), jnp.float32(0), obs)
        zeros = (jnp.zeros(each, jnp.float32) for each in (shape, (*shape, self.num_states)))
        values = LinearValues(self.create_features(spec), *zeros)
        return LSVIState.first(
            key,
            buffers=make_stacked_zeros(row, env.horizon, self.capacity),
            values=make_stacked_zeros(values, env.horizon),
        )

    def _collect_rows(self, key: Array, state: LSVIState, env: Environment) -> ReplayBuffer:
        """Group h of the episodes follows the policy to layer h. Its next two steps are kept."""
        size = env.horizon * self.batch
        groups = jnp.arange(size, dtype=jnp.int32) // self.batch

        def record_step(
            before: rollout.Episodes, actions: Array, after: rollout.Episodes
        ) -> ReplayBuffer:
            indices = ((before.layer - 1) * self.batch + jnp.arange(2 * self.batch)) % size
            return take(ReplayBuffer.create(before, actions, after, env.num_actions), indices)

        policy, episodes = _GreedyThenUniform(state.values), rollout.start_episodes(key, env, size)
        memory = groups * (state.step >= self.uniform_iterations)
        return rollout.play_episodes(env, policy, episodes, record_step, memory=memory)[1]

    def _plan_values(
        self, state: LSVIState, env: Environment, key: Array | None
    ) -> tuple[LinearValues, Array]:
        """Backward ridge regression of the reward plus the next layer's discounted value.

        Args:
            key: For the exploration rule. None plans without optimism.

        Returns:
            The values, and `[H]` whether the rule's priorities were valid.
        """
        horizon, discount = env.horizon, get_discount(env)
        filled = jnp.arange(self.capacity) < self.count_rows(state.step)

        def back_up_layer(later: LinearValues, inputs: Any) -> tuple[LinearValues, Any]:
            layer, feature_map, data = inputs
            next_values = jax.vmap(lambda obs: later.compute_values(obs, horizon).max())
            actions, is_played, continues = data.unpack_actions(filled, env.num_actions)
            later_values = jnp.where(continues, next_values(data.next_obs), 0)
            targets = data.rewards + jnp.float32(discount) * later_values
            actions = jax.nn.one_hot(actions, env.num_actions, dtype="f4") * is_played[:, None]
            features, is_valid = jax.vmap(feature_map)(data.obs), jnp.ones((), bool)
            # Features sum to 1, so a constant can move between the targets and the weights.
            prior = (key is not None) * self.optimistic_prior * jnp.where(filled, targets, 0).max()
            weights, uncertainty = solve_ridge(features, actions, targets[:, None] - prior, 1.0)
            if key is not None and self.exploration is not None:
                priorities, is_valid = self.exploration.compute_priorities(
                    derive_keys(key, layer), features.T @ actions
                )
                uncertainty = jax.vmap(jnp.diag)(priorities.T**2)
            uncertainty *= (key is not None) * jnp.float32(self.bonus) ** 2
            values = LinearValues(feature_map, weights[..., 0] + prior, uncertainty)
            return values, (values, is_valid)

        features = state.values.features
        terminal = make_stacked_zeros(take(state.values, 0)).replace(features=take(features, -1))
        inputs = (jnp.arange(horizon), features, state.buffers)
        return jax.lax.scan(back_up_layer, terminal, inputs, reverse=True)[1]

    @jit
    def step(self, state: LSVIState, env: Environment) -> LSVIState:
        collect_key, feature_key, plan_key = derive_keys(state.key, state.step, (3,))
        rows = self._collect_rows(collect_key, state, env)
        start = 2 * self.batch * state.step % self.capacity
        finite = jax.vmap(lambda layer: Status.healthy().flag_not_finite(0, *layer).ok)(
            (rows.obs, rows.rewards, rows.next_obs)
        )
        state = state.replace(
            step=state.step + 1,
            episodes=state.episodes + env.horizon * self.batch,
            status=state.status.flag(~finite.all(), Code.NOT_FINITE, finite.argmin()),
            buffers=jax.tree.map(
                lambda buffer, new: jax.lax.dynamic_update_slice_in_dim(buffer, new, start, 1),
                state.buffers,
                rows,
            ),
        )
        features, status = self.update_features(feature_key, state)
        state = state.replace(values=state.values.replace(features=features))
        values, is_valid = self._plan_values(state, env, plan_key)
        status = status.flag(~is_valid.all(), Code.INVALID_PRIORITIES, is_valid.argmin())
        return state.replace(status=status, values=values)

    def metrics(self, state: LSVIState) -> dict[str, Array]:
        return {"optimistic_value": state.values.weights[0].max()}

    @jit
    def result(self, state: LSVIState, env: Environment) -> PolicyResult:
        features, size = state.values.features, self.num_states
        shape = (
            size,
            env.num_actions,
            size + any(getattr(env, name, None) for name in END_PREDICATES),
        )
        filled = jnp.arange(self.capacity) < self.count_rows(state.step)
        separated = self.has_separated_codes(state)

        def record_layer(layer: Array, evidence: LayerEvidence) -> LayerEvidence:
            """Records the evidence that the code at `layer` depends on the preceding action."""
            data = take(state.buffers, layer - 1)
            earlier = jax.vmap(take(features, layer - 1))(data.obs).argmax(1)
            later = jax.vmap(take(features, layer))(data.next_obs).argmax(1)
            actions, is_played, continues = data.unpack_actions(filled, env.num_actions)
            later = jnp.where(continues, later, size)
            counts = count_occurrences(shape, earlier, actions, later, weights=is_played)
            marginals = counts.sum(1) / jnp.maximum(counts.sum((1, 2)), 1)[:, None]
            log_bayes_factor = jax.vmap(compute_log_bayes_factor)(counts, marginals).sum()
            has_distinct_states = (counts.any((0, 1)).sum() > 1) & separated[layer]
            has_distinct_states |= (filled & ~continues).any()
            return evidence.record_fit(layer, log_bayes_factor, has_distinct_states)

        evidence = jax.lax.fori_loop(
            1, env.horizon, record_layer, LayerEvidence.create(env.horizon)
        )
        status = evidence.flag_stall(state.status, 1, self.thresholds)
        return PolicyResult(state.episodes, status, self._plan_values(state, env, None)[0])


def lsvi_ucb(
    key: Array,
    env: Environment,
    *,
    num_states: int,
    episodes: int,
    batch: int = DEFAULT_BATCH,
    bonus: float | None = None,
    uniform: bool = False,
    exploration: Exploration | None = None,
    **options: Unpack[RunOptions],
) -> PolicyResult:
    """Finds a policy by LSVI-UCB on the true states: what `briee` would do with a perfect decoder.

    Observations must be the states, numbered from 0, and rewards from 0 to 1. Returns are
    discounted by `env.discount`, if it has one.

    Args:
        num_states: A bound on the observations.
        episodes: The maximum number of episodes.
        batch: The episodes for each layer in each iteration.
        bonus: The factor on the optimistic bonus; by default 1.
        uniform: Whether to explore with uniform actions alone, as another reference point.
        exploration: An `Exploration` whose priorities replace the bonus 1 / √(1 + visit count).

    >>> import jaxrl_bmdp as jb
    >>> env = jb.envs.tabular(jb.envs.comb_lock(jax.random.key(0), horizon=5, num_actions=3))
    >>> jb.lsvi_ucb(jax.random.key(1), env, num_states=3, episodes=2000)
    PolicyResult(status='ok', episodes=2000, with policy)
    """
    check_tabular(checked := check_env(env), "briee")
    if uniform and exploration is not None:
        raise ValueError("exploration would be unused with uniform=True; omit one of them")
    algorithm = LSVI.create(
        checked,
        num_states=num_states,
        episodes=episodes,
        batch=batch,
        bonus=DEFAULT_BONUS if bonus is None else bonus,
        exploration=exploration,
        optimistic_prior=True,
    )
    if uniform:
        algorithm = algorithm.replace(uniform_iterations=algorithm.iterations)
    return driver.run(algorithm, key, env, **options)
