"""The state of a run of `etc`, and its result."""

from flax import struct
from jax import Array

from jaxrl_bmdp.core.measurement import ValueBounds
from jaxrl_bmdp.core.results import PolicyResult, State
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.embed_to_control.confidence import ConfidenceSet
from jaxrl_bmdp.pomdp.embed_to_control.neural import LowRankFit
from jaxrl_bmdp.pomdp.embed_to_control.representation import Representation
from jaxrl_bmdp.pomdp.embed_to_control.tabular import TabularFit
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.policies import BeliefPolicy, Mixture, PolicyGraph


@stored("pomdp.etc.history")
class History(struct.PyTreeNode):
    """One entry for each round.

    Attributes:
        episodes: The training episodes so far.
        iterations: The paper's t so far.
        loss: The fitted model's largest Bellman loss.
        noise: The part of it that sampling noise explains.
        radius: The confidence set's largest radius for that loss.
        fitted_value: The planned value of the fitted model.
        optimistic_value: The planned value of the best model found in the set.
    """

    episodes: Array
    iterations: Array
    loss: Array
    noise: Array
    radius: Array
    fitted_value: Array
    optimistic_value: Array


@stored("pomdp.etc.result")
class EtcResult(PolicyResult):
    """What `etc` returns. Its `policy` is planned on `model`.

    Attributes:
        mixture: The paper's output: the optimistic policies, each weighted by its iterations.
        model: The fitted model, which is an environment too.
        history: Metrics for each round.
        representation: The per-step feature and the history embedding of `model`.
        value_bounds: The value of `policy`, measured on fresh episodes. It is `None` in a file
            from a release that did not measure it.
    """

    mixture: Mixture
    model: Model
    history: History
    representation: Representation
    value_bounds: ValueBounds | None = None


@stored("pomdp.etc.state")
class EtcState(State):
    """What `Etc` carries between rounds.

    Attributes:
        data: A buffer for every training episode, with flattened observations. Its
            `terminated` marks truncation before the horizon too.
        fit: The parameters from which the next round's fitting starts.
        representation: The fitted model.
        confidence: The latest confidence set.
        policy: The policy planned on the fitted model.
        optimistic_policies: Each round's optimistic policy, stacked.
        value_bounds: Those of the result. They are infinite until the last step measures them.
        is_worse_than_uniform: Whether that step measured uniform actions to earn more.
    """

    data: Trajectories
    fit: TabularFit | LowRankFit
    representation: Representation
    confidence: ConfidenceSet
    policy: PolicyGraph | BeliefPolicy
    optimistic_policies: PolicyGraph | BeliefPolicy
    history: History
    value_bounds: ValueBounds | None = None
    is_worse_than_uniform: Array | bool = False
