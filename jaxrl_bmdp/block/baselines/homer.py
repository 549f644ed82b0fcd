"""HOMER, a baseline: MusIK.comp with a contrastive objective in place of inverse kinematics."""

from typing import Literal, Unpack

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import Partial

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp._utils.trees import make_stacked_zeros, set_entry, take
from jaxrl_bmdp.block.baselines.classifier import make_authors_preset, train_classifier
from jaxrl_bmdp.block.collection import TransitionBatch
from jaxrl_bmdp.block.cover_learner import CoverState
from jaxrl_bmdp.block.covers import SearchedCover
from jaxrl_bmdp.block.estimators import average_by_group
from jaxrl_bmdp.block.function_classes import LayerFit, NeuralFunctionClass
from jaxrl_bmdp.block.learner import LearnerOptions, get_run_options
from jaxrl_bmdp.block.musik_comp import MusIKComp
from jaxrl_bmdp.block.presets import Preset
from jaxrl_bmdp.block.psdp import PSDP, PSDPState
from jaxrl_bmdp.core import driver
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.results import CoverResult
from jaxrl_bmdp.core.tabular import argmax_with_tolerance
from jaxrl_bmdp.core.validation import get_observation_spec
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.datasets import Dataset
from jaxrl_bmdp.representation.decoder import Decoder
from jaxrl_bmdp.representation.objectives import CheckedObjective, Contrastive


def _fit_value_heads(
    key: Array, function_class: NeuralFunctionClass, data: Dataset, previous: Decoder
) -> LayerFit:
    """Learns the later codes, then regresses the indicator of each on a head of action values."""
    decoder_key, head_key = derive_keys(key, 0, (2,))
    if function_class.objective is None:
        search = train_classifier(decoder_key, function_class, data, previous)
    else:
        search = function_class.fit_decoders(decoder_key, data, previous)
    indicators = jax.nn.one_hot(search.codes[1], data.num_codes, dtype=jnp.float32, axis=0)
    heads, losses = jax.vmap(function_class.regress_head, in_axes=(0, None, 0))(
        derive_keys(head_key, 0, (data.num_codes,)), data, indicators
    )
    return function_class.make_fit(data, search, heads, losses)


@stored("block.homer")
class Homer(MusIKComp):
    """`homer` with greedy search, as an `init`/`step` pair. Make one with `create`."""

    @staticmethod
    def make_presets(num_states: int, num_actions: int) -> dict[str, Preset]:
        return {"authors": make_authors_preset(num_states, num_actions)}

    def last_step(
        self, key: Array, drawn: TransitionBatch, known: Decoder, num_actions: int
    ) -> tuple[LayerFit, Array]:
        """The layer policy that reaches each code, and `[S]` the parent with the highest value."""
        data, function_class = drawn.make_dataset(num_actions, self.num_states), self.function_class
        if isinstance(function_class, NeuralFunctionClass):
            fit = _fit_value_heads(key, function_class, data, known)
        else:
            objective = function_class.objective or CheckedObjective(Contrastive())
            fit = function_class.replace(objective=objective).fit_kinematics(key, data, known)
        values = average_by_group(fit.scores, drawn.roll_in, self.num_states)
        return fit, argmax_with_tolerance(values, 0)


def _compute_arrival_reward(
    decoder: Decoder,
    goal: Array,
    code: Array,
    layer: Array,
    obs: Array,
    action: Array,
    next_obs: Array,
) -> Array:
    return (layer + 1 == goal) & (decoder(next_obs) == code)


@stored("block.homer_with_psdp")
class HomerWithPSDP(Homer):
    """`homer` in its general form, which runs PSDP for each code of each layer."""

    @jit
    def init(self, key: Array, env: Environment) -> CoverState:
        policy = self.function_class.create_policy(get_observation_spec(env), 1)
        policies = make_stacked_zeros(policy, env.horizon, self.num_states, env.horizon)
        cover = SearchedCover(policies, env.horizon, self.num_states, env.num_actions)
        return self.create_state(key, env, cover)

    @jit
    def step(self, state: CoverState, env: Environment) -> CoverState:
        state, fit, _ = self._fit_next_layer(state, env)
        cover, goal, decoder = state.cover, state.step, take(fit.search.decoders, 1)
        keys = derive_keys(state.key, state.episodes, (self.num_states,))
        function_class = self.function_class.replace(objective=None)

        def search_policy(index: Array) -> PSDPState:
            reward = Partial(_compute_arrival_reward, decoder, goal, state.targets[index])
            planner = PSDP(function_class, self.samples, self.exploration, cover, reward)
            initial = planner.init(keys[index], env).replace(step=env.horizon - goal)
            return jax.lax.fori_loop(
                0,
                goal,
                lambda _, plan: planner.fit_layer(plan, env, 1.0, rewards_end=False),
                initial,
            )

        plans = jax.lax.map(search_policy, jnp.arange(self.num_states))
        first_failure = take(plans.status, jnp.argmin(plans.status.ok))
        policies = set_entry(cover.layer_policies, goal, plans.policy.layer_policies)
        return state.replace(
            episodes=state.episodes + plans.episodes.sum(dtype=jnp.int32),
            status=optax.tree.where(state.status.ok, first_failure, state.status),
            cover=cover.replace(layer_policies=policies),
        )


def homer(
    key: Array,
    env: Environment,
    *,
    num_states: int,
    samples: int,
    search: Literal["greedy", "psdp"] = "greedy",
    **options: Unpack[LearnerOptions],
) -> CoverResult:
    """Learns a policy cover with HOMER, a baseline that classifies real against false transitions.

    It is `musik_comp` with the objective `Contrastive()`, and parents selected by predicted value.
    `objective=Contrastive(conditional=False)` draws false transitions as the paper does.

    Reference: Misra, Henaff, Krishnamurthy and Langford, "Kinematic State Abstraction and Provably
    Efficient Rich-Observation Reinforcement Learning", ICML 2020.

    Args:
        num_states: A bound on the number of latent states in one layer.
        samples: The episodes in each data set.
        search: How to reach each code. "greedy" adds a step to a policy of the layer before, in
            `samples * (H - 1)` episodes. "psdp" searches from the start, which covers that do not
            compose need, in `num_states * samples * H * (H - 1) / 2` more.
        **options: See `LearnerOptions`. The preset is "authors". A head gives action values.

    >>> import jaxrl_bmdp as jb
    >>> env = jb.envs.comb_lock(jax.random.key(0), horizon=5, num_actions=3)
    >>> jb.homer(jax.random.key(1), env, num_states=3, samples=600)
    CoverResult(status='ok', episodes=2400, with cover)
    """
    if search not in ("greedy", "psdp"):
        raise ValueError(f"search must be 'greedy' or 'psdp', but is {search!r}")
    learner = Homer if search == "greedy" else HomerWithPSDP
    algorithm = learner.create(env, num_states=num_states, samples=samples, **options)
    return driver.run(algorithm, key, env, **get_run_options(options))
