"""The thresholds of `pomdp.solve`."""

from flax import struct

from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.goodness_of_fit import FitTestConfig


@stored("pomdp.solve.config")
class SolveConfig(struct.PyTreeNode):
    """The thresholds of `pomdp.solve`. A chunk is 64 episodes, and likelihoods are in nats.

    Attributes:
        exploring_fraction: The fraction of episodes that seek rare visits. The rest follow a plan.
        optimism: That plan's bonus for an untried action, as a fraction of the range of rewards.
        random_actions: The mean number of uniform actions in an episode.
        pseudocount: The weight of the prior in each row of probabilities.
        step_threshold: The chi-squared statistic for each degree of freedom at which a step's row
            leaves the row that is pooled over steps.
        action_threshold: The same for the emissions after an action. It is higher, so that the
            transitions explain what either could.
        step_size: The weight of the latest counts in stepwise EM.
        search_iterations, search_chunks: The iterations of EM for a proposal, and their chunks.
        search_states: A proposal with more states gets proportionally more iterations.
        refit_iterations, refit_chunks: The same before two models are compared.
        final_iterations, final_chunks: The same for the model that is returned.
        persistence: The range of the log odds that a split state's bit is kept for one step.
        marker_probabilities: The probability that this bit starts as the occurrence of a symbol:
            for a model that passes `fit_test`, and for one that fails it.
        merge_loss: The range from which a proposal draws the most likelihood that a merge may lose.
        merge_chunks: The chunks on which that loss is summed.
        state_penalty: The held-out likelihood that one more state must gain.
        shared_bonus: The same for a model for each step, over a stationary one.
        early_episodes: A stage has two proposals until there are so many episodes, and then one.
        max_rounds: It has up to this many while the model fails `fit_test`.
        search_entries: A limit on those proposals times the entries of the transition table.
        max_uncertainty: The largest `uncertainty` with which the status is ok, as a fraction of
            the policy's gain over uniform actions.
        stage_growth: The relative growth of the episode count in a stage.
        test_fraction, max_test_episodes: The episodes at the end that only test the model.
        buffer_words: The capacity of the buffer in 4-byte words. It holds at least 512 episodes.
        reward_bins: The number of bins by which rewards are evidence about the state.
        points, final_points: The planner's beliefs for each step: in a stage, and at the end if
            `num_states` is over half of `points`.
        fit_test: The thresholds of the goodness-of-fit test.
    """

    exploring_fraction: float = 0.75
    optimism: float = 0.5
    random_actions: float = 0.5
    pseudocount: float = 0.1
    step_threshold: float = 2.0
    action_threshold: float = 6.0
    step_size: float = 0.6
    search_iterations: int = 30
    search_chunks: int = 2
    search_states: int = 16
    refit_iterations: int = 2
    refit_chunks: int = 16
    final_iterations: int = 6
    final_chunks: int = 128
    persistence: tuple[float, float] = (1.0, 5.0)
    marker_probabilities: tuple[float, float] = (0.4, 0.7)
    merge_loss: tuple[float, float] = (3.0, 30.0)
    merge_chunks: int = 12
    state_penalty: float = 0.5
    shared_bonus: float = 2.0
    early_episodes: int = 4096
    max_rounds: int = 4
    search_entries: int = 2**20
    max_uncertainty: float = 0.3
    stage_growth: float = struct.field(pytree_node=False, default=0.2)
    test_fraction: float = struct.field(pytree_node=False, default=0.1)
    max_test_episodes: int = struct.field(pytree_node=False, default=2048)
    buffer_words: int = struct.field(pytree_node=False, default=2**25)
    reward_bins: int = struct.field(pytree_node=False, default=16)
    points: int = struct.field(pytree_node=False, default=64)
    final_points: int = struct.field(pytree_node=False, default=256)
    fit_test: FitTestConfig = struct.field(pytree_node=False, default=FitTestConfig())
