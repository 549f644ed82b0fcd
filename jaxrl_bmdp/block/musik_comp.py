"""Algorithm 5 of the MusIK paper: the variant for covers that compose, used in its experiments."""

from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp._utils.trees import make_stacked_zeros, set_entry
from jaxrl_bmdp.block.collection import TransitionBatch
from jaxrl_bmdp.block.cover_learner import CoverLearner, CoverState
from jaxrl_bmdp.block.covers import ComposedCover
from jaxrl_bmdp.block.estimators import assign_targets, average_by_group, compute_surprisal
from jaxrl_bmdp.block.function_classes import LayerFit
from jaxrl_bmdp.block.learner import LearnerOptions, get_run_options
from jaxrl_bmdp.block.presets import Preset, make_musik_presets
from jaxrl_bmdp.core import driver
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.results import CoverResult
from jaxrl_bmdp.core.validation import get_observation_spec
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.decoder import Decoder


@stored("block.musik_comp")
class MusIKComp(CoverLearner):
    """`musik_comp` as an `init`/`step` pair. Make one with `create`. Each `step` learns a layer."""

    @staticmethod
    def make_presets(num_states: int, num_actions: int) -> dict[str, Preset]:
        return make_musik_presets(num_states, num_actions, values=False)

    @jit
    def init(self, key: Array, env: Environment) -> CoverState:
        horizon, num_states = env.horizon, self.num_states
        policy = self.function_class.create_policy(get_observation_spec(env), num_states)
        policies = make_stacked_zeros(policy, horizon)
        targets = jnp.zeros((horizon, horizon, num_states), jnp.int32)
        cover = ComposedCover(policies, horizon, num_states, env.num_actions, targets)
        return self.create_state(key, env, cover)

    def last_step(
        self, key: Array, drawn: TransitionBatch, known: Decoder, num_actions: int
    ) -> tuple[LayerFit, Array]:
        """Lines 9 to 11: the layer policy that reaches each code, and `[S]` its parent policy.

        `drawn` holds the transitions, and `known` the decoders from which the fit starts.
        """
        data = drawn.make_dataset(num_actions, self.num_states)
        fit = self.function_class.fit_kinematics(key, data, known)
        # Arrival frequencies are the exact solution of the second regression.
        arrivals = jax.nn.one_hot(fit.search.codes[1], self.num_states, dtype=jnp.float32)
        return fit, average_by_group(arrivals, drawn.roll_in, self.num_states).argmax(0)

    def _fit_next_layer(
        self, state: CoverState, env: Environment
    ) -> tuple[CoverState, LayerFit, Array]:
        """Collects and fits. Returns the next state but for its cover, the fit and the parents."""
        collect_key, fit_key = derive_keys(state.key, state.episodes, (2,))
        layer, goal = state.step, state.step + 1
        batch = self.collect_batch(collect_key, state, env, layer)
        previous = state.get_previous_decoders(layer, goal)
        fit, parents = self.last_step(fit_key, batch, previous, env.num_actions)
        targets = assign_targets(compute_surprisal(fit.search.codes[1], self.num_states))
        state = state.replace(step=goal, targets=targets)
        return state.record_fit(batch, batch.after.obs, fit, goal, self.thresholds), fit, parents

    @jit
    def step(self, state: CoverState, env: Environment) -> CoverState:
        cover, layer = state.cover, state.step
        assert isinstance(cover, ComposedCover)
        state, fit, parents = self._fit_next_layer(state, env)

        # Line 12: policy j follows its parent, then takes the last step.
        targets = set_entry(cover.targets[layer][:, parents[state.targets]], layer, state.targets)
        cover = cover.replace(
            layer_policies=set_entry(cover.layer_policies, layer, fit.policy),
            targets=set_entry(cover.targets, layer + 1, targets),
        )
        return state.replace(cover=cover)


def musik_comp(
    key: Array,
    env: Environment,
    *,
    num_states: int,
    samples: int,
    **options: Unpack[LearnerOptions],
) -> CoverResult:
    """Learns a policy cover by adding one step to a policy of the layer before.

    It is MusIK with IKDP stopped after one backward step, so it takes only `samples * (H - 1)`
    episodes. The cover is good only where covers compose, as on the lock but not on diamonds.

    Reference: Mhammedi, Foster and Rakhlin, "Representation Learning with Multi-Step Inverse
    Kinematics", ICML 2023, Algorithm 5.

    Args:
        num_states: A bound on the number of latent states in one layer.
        samples: The episodes for each layer (n).
        **options: See `LearnerOptions`. The presets are "paper", for appendix C, and "authors",
            for their published code.

    >>> import jaxrl_bmdp as jb
    >>> env = jb.envs.comb_lock(jax.random.key(0), horizon=5, num_actions=3)
    >>> jb.musik_comp(jax.random.key(1), env, num_states=3, samples=600)
    CoverResult(status='ok', episodes=2400, with cover)
    """
    algorithm = MusIKComp.create(env, num_states=num_states, samples=samples, **options)
    return driver.run(algorithm, key, env, **get_run_options(options))
