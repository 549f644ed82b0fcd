"""The thresholds of `pomdp.solve`."""

from flax import struct

from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.goodness_of_fit import FitTestConfig


@stored("pomdp.solve.config")
class SolveConfig(struct.PyTreeNode):
    """The thresholds of `pomdp.solve`. Likelihoods are in nats.

    Attributes:
        exploring_fraction: The fraction of episodes that explore. The rest follow a plan.
        optimism: That plan's bonus for an untried action, as a fraction of its rewards' range.
        pseudocount: The weight of the prior in each row of probabilities.
        step_threshold: The chi-squared statistic for each degree of freedom at which a step's row
            leaves the row that is pooled over steps.
        action_threshold: The same for the emissions after an action. It is higher, so that the
            transitions explain what either could.
        search_iterations: The iterations of EM for a small proposal. A large one gets more.
        marker_probabilities: The probability that a split state's bit starts as the occurrence of
            a symbol: for a model that passes `fit_test`, and for one that fails it.
        merge_loss: The range from which a proposal draws the most likelihood that a merge may lose.
        state_penalty: The held-out likelihood that one more state must gain. Tables that differ
            by step cost as much as 4 states.
        max_rounds: The most proposals in a stage, which it has while the model fails `fit_test`.
        max_uncertainty: The largest `uncertainty` with which the status is ok, as a fraction of
            the policy's gain over uniform actions.
        test_fraction: The fraction of the episodes, up to 2,048, that only test the result.
        buffer_words: The capacity of the buffer in 4-byte words. It holds at least 512 episodes.
        fit_test: The thresholds of the goodness-of-fit test.
    """

    exploring_fraction: float = 0.75
    optimism: float = 0.5
    pseudocount: float = 0.1
    step_threshold: float = 2.0
    action_threshold: float = 6.0
    search_iterations: int = 30
    marker_probabilities: tuple[float, float] = (0.4, 0.7)
    merge_loss: tuple[float, float] = (3.0, 30.0)
    state_penalty: float = 0.5
    max_rounds: int = 4
    max_uncertainty: float = 0.3
    test_fraction: float = struct.field(pytree_node=False, default=0.1)
    buffer_words: int = struct.field(pytree_node=False, default=2**25)
    fit_test: FitTestConfig = struct.field(pytree_node=False, default=FitTestConfig())
