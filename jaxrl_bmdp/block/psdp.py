"""Algorithm 4 of the MusIK paper: policy search by dynamic programming."""

from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp._utils.trees import make_stacked_zeros, set_entry
from jaxrl_bmdp.block.collection import TransitionBatch, collect_transitions
from jaxrl_bmdp.block.covers import MarkovPolicy
from jaxrl_bmdp.block.diagnostics import LayerEvidence
from jaxrl_bmdp.block.function_classes import NeuralFunctionClass
from jaxrl_bmdp.block.learner import Learner, LearnerOptions, check_dataset_memory, get_run_options
from jaxrl_bmdp.block.presets import Preset, make_musik_presets
from jaxrl_bmdp.core import driver, rollout
from jaxrl_bmdp.core.protocols import (
    END_PREDICATES,
    Cover,
    Environment,
    PyTree,
    Reward,
    get_discount,
)
from jaxrl_bmdp.core.results import PolicyResult, State
from jaxrl_bmdp.core.validation import check_cover, check_env, get_observation_spec
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation import moments
from jaxrl_bmdp.representation.datasets import ReturnDataset
from jaxrl_bmdp.representation.decoder import Decoder
from jaxrl_bmdp.representation.evidence import compute_log_bayes_factor
from jaxrl_bmdp.representation.selection import DecoderSearchResult, standardize_views


class _RewardedEnvironment(struct.PyTreeNode):
    """`env` with the reward that PSDP maximises: zero before `start`, and discounted from there.

    Attributes:
        reward: Replaces the reward of `env`, unless it is None.
        rewards_end: Whether the step that ends an episode has a reward.
    """

    env: Environment
    reward: Reward | None
    start: Array
    discount_factor: ArrayLike
    rewards_end: bool = struct.field(pytree_node=False)

    @property
    def horizon(self) -> int:
        return self.env.horizon

    @property
    def num_actions(self) -> int:
        return self.env.num_actions

    def _forward_predicate(self, name: str) -> Callable[[PyTree], Array] | None:
        predicate = getattr(self.env, name, None)
        return predicate and (lambda state: predicate(state[-1]))

    is_terminal = property(lambda self: self._forward_predicate("is_terminal"))
    is_truncated = property(lambda self: self._forward_predicate("is_truncated"))

    def reset(self, key: Array) -> tuple[Array, PyTree]:
        obs, state = self.env.reset(key)
        return obs, (jnp.zeros((), jnp.int32), None if self.reward is None else obs, state)

    def step(self, key: Array, state: PyTree, action: Array) -> tuple[Array, PyTree, Array]:
        layer, obs, inner = state
        next_obs, inner, reward = self.env.step(key, inner, action)
        if self.reward is not None:
            reward, obs = jnp.asarray(self.reward(layer, obs, action, next_obs)), next_obs
            if reward.shape:
                raise ValueError(f"reward must return a scalar, but returns shape {reward.shape}")
        for name in () if self.rewards_end else END_PREDICATES:
            if predicate := getattr(self.env, name, None):
                reward = jnp.where(predicate(inner), 0, jnp.float32(reward))
        weight = jnp.where(layer < self.start, 0, self.discount_factor ** (layer - self.start))
        return next_obs, (layer + 1, obs, inner), jnp.float32(weight * reward)


@stored("block.psdp_state")
class PSDPState(State):
    """The state of PSDP.

    Attributes:
        policy: The policy so far. It is undefined at layers that are not yet learned.
        decoders: `[V]` the latest decoders, from which the next fit starts.
        evidence: The evidence for each layer.
    """

    policy: MarkovPolicy
    decoders: Decoder
    evidence: LayerEvidence


@stored("block.psdp")
class PSDP(Learner):
    """`psdp` as an `init`/`step` pair. Make one with `create(...).on(env, cover)`.

    Each `step` learns one layer, from the last to the first.
    """

    cover: Cover | None = None
    reward: Reward | None = None

    @staticmethod
    def make_presets(num_states: int, num_actions: int) -> dict[str, Preset]:
        return make_musik_presets(num_states, num_actions, values=True)

    def on(self, env: Environment, cover: Cover, reward: Reward | None = None) -> PSDP:
        """These settings, with the cover to roll in with and the reward to maximise."""
        if isinstance(self.function_class, NeuralFunctionClass) and self.function_class.objective:
            raise ValueError(
                "psdp with a head or a preset trains no decoder, so objective would be unused; "
                "omit one of them"
            )
        if reward is not None and not callable(reward):
            raise TypeError(
                f"reward must be a function of (layer, obs, action, next_obs), but is {reward!r}"
            )
        if reward is not None and not isinstance(reward, Partial):
            reward = Partial(reward)
        return self.replace(cover=check_cover(cover, check_env(env)), reward=reward)

    def num_steps(self, env: Environment) -> int:
        return env.horizon

    @jit
    def init(self, key: Array, env: Environment) -> PSDPState:
        check_dataset_memory(self.samples, env, self.num_states, key, env, self)
        spec, function_class = get_observation_spec(env), self.function_class
        policies = make_stacked_zeros(function_class.create_policy(spec, 1), env.horizon)
        num_views = 1 if function_class.objective is None else 2
        return PSDPState.first(
            key,
            policy=MarkovPolicy(policies),
            decoders=make_stacked_zeros(function_class.create_decoder(spec), num_views),
            evidence=LayerEvidence.create(env.horizon),
        )

    @jit
    def step(self, state: PSDPState, env: Environment) -> PSDPState:
        return self.fit_layer(state, env, get_discount(env))

    def fit_layer(
        self, state: PSDPState, env: Environment, discount: ArrayLike, *, rewards_end: bool = True
    ) -> PSDPState:
        """One `step`, for returns with the given `discount`.

        Args:
            rewards_end: False gives reward 0 to the step that ends an episode.
        """
        if self.cover is None:
            raise ValueError("PSDP has no cover; call on(env, cover) before step")
        collect_key, fit_key = derive_keys(state.key, state.episodes, (2,))
        layer = env.horizon - 1 - state.step
        rewarded = _RewardedEnvironment(env, self.reward, layer, discount, rewards_end)

        # Lines 2 to 5: roll in, act uniformly, and roll out with the later layers' policies.
        batch = collect_transitions(
            collect_key, rewarded, self.cover, layer, self.samples, exploration=self.exploration
        )
        final, _ = rollout.advance_episodes(rewarded, state.policy, batch.after, until=env.horizon)

        # Lines 6 and 7: regress the return on the observation and the action, and be greedy.
        # The observation at a truncation is a state's, so an objective may use it.
        untruncated = batch.replace(after=batch.after.replace(truncated=None))
        transitions = untruncated.make_dataset(env.num_actions, self.num_states)
        fit = self.function_class.fit_values(fit_key, transitions, final.total, state.decoders)

        significant = self.thresholds.significant_evidence
        data = ReturnDataset.create(transitions, final.total)
        is_informative = self._has_informative_observations(untruncated, data, fit.search)
        evidence = jnp.where(is_informative, jnp.maximum(fit.search.evidence, 2 * significant), 0)
        status = batch.flag_failures(state.status).flag_not_finite(layer, final.total)
        return state.replace(
            step=state.step + 1,
            episodes=state.episodes + self.samples,
            status=fit.flag_failures(status, layer),
            policy=MarkovPolicy(set_entry(state.policy.layer_policies, layer, fit.policy)),
            decoders=fit.search.decoders,
            evidence=state.evidence.record_fit(layer, evidence, fit.search.evidence > significant),
        )

    def _has_informative_observations(
        self, batch: TransitionBatch, data: ReturnDataset, search: DecoderSearchResult
    ) -> Array:
        """Whether the observations cluster, or predict the roll-in policy or the return.

        Episodes that end, here or earlier, count as a cluster.
        """
        assert self.cover is not None
        significant, constant = self.thresholds.significant_evidence, jnp.zeros_like(data.labels)
        points = standardize_views(data.views)[1][0]
        whitened = points @ moments.compute_whitening_matrix(points)
        groupings = jnp.stack([batch.roll_in, data.labels * data.num_codes + data.return_bins])
        sizes = (1, max(self.cover.num_states, data.num_labels * data.num_codes))
        dependence = jax.lax.map(
            lambda groups: moments.compute_dependence_evidence(whitened, constant, groups, sizes),
            groupings,
        )
        counts = data.count_labels(constant[None])
        baseline = compute_log_bayes_factor(counts, data.label_probabilities)
        return (
            (dependence.max() > 2 * significant)
            | (search.evidence > jnp.maximum(baseline, 0) + significant)
            | search.has_clusters[0]
            | (data.num_codes == 1)
            | ~(batch.before.is_running & batch.after.is_running).all()
        )

    def metrics(self, state: PSDPState) -> dict[str, Array]:
        return state.evidence.get_metrics(state.policy.horizon - state.step)

    @jit
    def result(self, state: PSDPState, env: Environment) -> PolicyResult:
        status = state.evidence.flag_stall(state.status, 0, self.thresholds)
        return PolicyResult(state.episodes, status, state.policy)


def psdp(
    key: Array,
    env: Environment,
    cover: Cover,
    *,
    num_states: int,
    samples: int,
    reward: Reward | None = None,
    **options: Unpack[LearnerOptions],
) -> PolicyResult:
    """Finds a near-optimal Markov policy, given a policy cover.

    From the last layer to the first, it rolls in with the cover, and is greedy for

        argmin over f and φ of  Σ (f(φ(x), a) - return)².

    That takes `samples * H` episodes. Returns are discounted by `env.discount`, if it has one.

    Reference: Bagnell, Kakade, Ng and Schneider, "Policy Search by Dynamic Programming", 2003, in
    the form of Algorithm 4 of the MusIK paper.

    Args:
        cover: From any learner, or your own.
        num_states: A bound on the number of latent states in one layer.
        samples: The episodes for each layer (n).
        reward: A function of `(layer, obs, action, next_obs)` that replaces the environment's
            reward, up to the step that ends the episode. Tasks given as a `jax.tree_util.Partial`
            of one function share a compilation.
        **options: See `LearnerOptions`. The presets are "paper" and "authors". An objective trains
            the decoder on one-step transitions, in place of the returns. An exploration rule
            receives zero counts, because each layer is sampled once.

    >>> import jaxrl_bmdp as jb
    >>> keys = jax.random.split(jax.random.key(0), 4)
    >>> env = jb.envs.comb_lock(keys[0], horizon=5, num_actions=3)
    >>> cover = jb.musik_comp(keys[1], env, num_states=3, samples=600).cover
    >>> policy = jb.psdp(keys[2], env, cover, num_states=3, samples=600).policy
    >>> float(jb.evaluate(keys[3], env, policy).mean_return)
    1.0
    """
    algorithm = PSDP.create(env, num_states=num_states, samples=samples, **options)
    return driver.run(algorithm.on(env, cover, reward), key, env, **get_run_options(options))
