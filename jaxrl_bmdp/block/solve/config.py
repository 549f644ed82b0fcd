"""The thresholds of `solve`."""

from typing import Any

from flax import struct

from jaxrl_bmdp._utils.control_flow import get_namespace
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.codebook import CodebookConfig


@stored("solve.config")
class SolveConfig(struct.PyTreeNode):
    """The thresholds of `solve`. Regrets are fractions of the policy's gain over simple baselines.

    All but the four sizes are leaves, so changing one compiles nothing, and `vmap` can map over it.

    Attributes:
        tolerance: Without a budget, the run stops when the regret bound falls to this.
        budget_tolerance: With a budget, the run stops before its end at this regret bound.
        max_regret: The largest regret bound with which the status is ok. It is also the accepted
            error of the model's prediction of fresh episodes.
        rare_probability: The run does not stop until an outcome of this probability would have
            been seen, for every state, action and layer, or `min_episodes` were played.
        miss_probability: The accepted probability of not having seen that outcome.
        min_episodes: See `rare_probability`.
        max_episodes: The episode limit of a run without a budget.
        standard_errors: The width of the model's bound on the regret, in standard errors.
        bootstrap_samples: The number of perturbed models behind that bound.
        max_history_effect: The standard deviation of the return that an earlier step may explain
            before the status is `NOT_MARKOV`.
        layer_evidence: The evidence, in nats, at which a code gets dynamics for each layer.
        layer_priority: The weight of a layer's own visit counts, for a code with shared dynamics.
        max_frontier: Every episode explores while an untried action can be reached with this
            probability.
        replanning_growth: After that, the relative growth of the episode count between two plans.
        unbounded_episodes: The status is `UNBOUNDED_STATES` if, after so many episodes, most first
            observations have occurred in no other episode.
        max_novelty: Exact matching is replaced by clustering if a repeated action gives a unique
            observation more often than this.
        min_novelty: Clustering is replaced by exact matching below this frequency.
        training_episodes: The episodes after which the network may first be trained.
        max_offset: The most steps between two observations that it is trained on.
        stage_growth: The relative growth of the episode count in a stage. It is half of this while
            codes are being found.
        buffer_steps: The capacity of the replay buffer, in steps. It holds 256 to 8,192 episodes.
        buffer_words: Its capacity in features, which applies if it gives fewer steps.
        codebook: The thresholds for splitting and merging codes.
    """

    tolerance: float = 0.05
    budget_tolerance: float = 0.005
    max_regret: float = 0.1
    rare_probability: float = 0.02
    miss_probability: float = 0.005
    min_episodes: int = 4608
    max_episodes: int = 2**17
    standard_errors: float = 3.0
    bootstrap_samples: int = struct.field(pytree_node=False, default=32)
    max_history_effect: float = 0.1
    layer_evidence: float = 6.0
    layer_priority: float = 0.004
    max_frontier: float = 0.5
    replanning_growth: float = 0.03
    unbounded_episodes: int = 512
    max_novelty: float = 0.2
    min_novelty: float = 0.005
    training_episodes: int = 2048
    max_offset: int = struct.field(pytree_node=False, default=8)
    stage_growth: float = 0.2
    buffer_steps: int = struct.field(pytree_node=False, default=2**16)
    buffer_words: int = struct.field(pytree_node=False, default=2**24)
    codebook: CodebookConfig = CodebookConfig()

    @property
    def min_visits(self) -> Any:
        """The visits after which an outcome of `rare_probability` has almost surely occurred."""
        xp = get_namespace(self)
        return xp.log(self.miss_probability) / xp.log1p(-self.rare_probability)
