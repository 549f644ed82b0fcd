"""The state and the shared steps of the learners that return a policy cover."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import apply_if
from jaxrl_bmdp._utils.trees import set_entry, take
from jaxrl_bmdp.block.collection import TransitionBatch, collect_transitions
from jaxrl_bmdp.block.covers import StackedCover
from jaxrl_bmdp.block.diagnostics import CoverageLowerBound, LayerEvidence
from jaxrl_bmdp.block.function_classes import LayerFit
from jaxrl_bmdp.block.learner import Learner, check_dataset_memory
from jaxrl_bmdp.block.thresholds import Thresholds
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.results import CoverResult, State
from jaxrl_bmdp.core.status import Code
from jaxrl_bmdp.core.validation import get_observation_spec
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.decoder import Decoder
from jaxrl_bmdp.representation.evidence import count_occurrences


@stored("block.cover_state")
class CoverState(State):
    """The state of a `CoverLearner`.

    Attributes:
        cover: The policies so far. Those of layers that are not yet learned are undefined.
        decoders: `[H]` the latest decoder of each layer.
        targets: `[S]` the target code of each of the latest policies.
        surprisal: `[S]` the surprisal of each of those targets under uniform actions, in nats.
        evidence: The evidence for each layer.
        coverage_bound: What the latest layer's cover must reach.
        visit_counts: `[H, S]` how many episodes of a layer's latest data set reached each target.
    """

    cover: StackedCover
    decoders: Decoder
    targets: Array
    surprisal: Array
    evidence: LayerEvidence
    coverage_bound: CoverageLowerBound
    visit_counts: Array

    def get_previous_decoders(self, layer: Array, goal: Array) -> Decoder:
        """The decoders from which a fit starts. A new layer uses that of the layer before."""
        return take(self.decoders, jnp.stack([layer, jnp.where(goal == layer + 1, layer, goal)]))

    def record_fit(
        self,
        batch: TransitionBatch,
        later: Array,
        fit: LayerFit,
        goal: Array,
        thresholds: Thresholds,
    ) -> Self:
        """Records a fit to `batch`, whose episodes had the observations `later` at layer `goal`."""
        layer, search = batch.before.layer, fit.search
        decoder, codes = take((search.decoders, search.codes), 1)
        status = batch.flag_failures(self.status).flag_not_finite(goal, later)

        def update_bound(carry: tuple) -> tuple:
            """Tests the cover of `layer` against its bound, then computes the bound for `goal`."""
            log_bayes_factor, violated = self.coverage_bound.check_cover(batch, thresholds)
            return (
                status.flag(violated, Code.CONTRADICTED, layer),
                self.evidence.record_fit(layer, log_bayes_factor),
                CoverageLowerBound.estimate(batch, fit.policy, decoder, codes, thresholds),
            )

        unchanged = (status, self.evidence, self.coverage_bound)
        status, evidence, bound = apply_if(goal == layer + 1, update_bound, unchanged)
        has_distinct_states = search.has_clusters[1] | (codes == len(self.targets)).any()
        visit_counts = count_occurrences(self.targets.shape, codes)[self.targets]
        return self.replace(
            episodes=self.episodes + batch.before.size,
            status=fit.flag_failures(status, goal),
            decoders=set_entry(self.decoders, jnp.stack([layer, goal]), search.decoders),
            evidence=evidence.record_fit(goal, search.evidence, has_distinct_states),
            coverage_bound=bound,
            visit_counts=set_entry(self.visit_counts, goal, visit_counts),
        )


class CoverLearner(Learner):
    """A learner whose step h learns the cover of layer h."""

    def num_steps(self, env: Environment) -> int:
        return env.horizon - 1

    def create_state(self, key: Array, env: Environment, cover: StackedCover) -> CoverState:
        """The state before any step, with the initial `cover`."""
        check_dataset_memory(
            self.samples, env, self.num_states, key, env, self, num_rollouts=self.num_rollouts
        )
        decoder = self.function_class.create_decoder(get_observation_spec(env))
        zeros = jnp.zeros(self.num_states, jnp.float32)
        return CoverState.first(
            key,
            cover=cover,
            decoders=jax.tree.map(lambda leaf: jnp.repeat(leaf[None], env.horizon, 0), decoder),
            targets=jnp.zeros(self.num_states, jnp.int32),
            surprisal=zeros,
            evidence=LayerEvidence.create(env.horizon),
            coverage_bound=CoverageLowerBound(decoder, zeros),
            visit_counts=jnp.zeros((env.horizon, self.num_states), jnp.float32),
        )

    def collect_batch(
        self, key: Array, state: CoverState, env: Environment, layer: Array
    ) -> TransitionBatch:
        """Collects `samples` transitions at `layer`, rolling in with the cover of `state`."""
        return collect_transitions(
            key,
            env,
            state.cover,
            layer,
            self.samples,
            num_rollouts=self.num_rollouts,
            exploration=self.exploration,
            visit_counts=state.visit_counts[layer],
        )

    def metrics(self, state: CoverState) -> dict[str, Array]:
        return state.evidence.get_metrics(state.step)

    @jit
    def result(self, state: CoverState, env: Environment) -> CoverResult:
        status = state.evidence.flag_stall(state.status, 1, self.thresholds)
        return CoverResult(state.episodes, status, state.cover)
