"""The thresholds and computational budgets of `etc`."""

import dataclasses

from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.goodness_of_fit import FitTestConfig


@stored("pomdp.etc.config")
@dataclasses.dataclass(frozen=True)
class EtcConfig:
    """The thresholds and computational budgets of `etc`.

    Attributes:
        relative_margin: A calibrated radius exceeds the fitted model's loss by at least this
            fraction of that model's largest loss.
        margin: It also exceeds it by at least this multiple of 1 / √t, after t iterations.
        reward_headroom: An unknown reward may exceed the largest observed one by this multiple of
            the observed range.
        rank_tolerance: U† ignores the eigenvalues of UᵀU below this fraction of its largest entry.
        inverse_norm_factor: The bound of Assumption 5.1 on the norm of U†, as a multiple of the
            fitted model's norm.
        search_blocks: The number of times that the search replans.
        search_steps: The Adam steps of the search between two plans.
        search_learning_rate: Their initial size, in logits.
        belief_points: The planner's beliefs for each layer.
        test_fraction: The fraction of the iterations that is reserved for testing the result.
        max_test_episodes: The upper limit of that reserve, which is at least one iteration.
        fit_test: The thresholds of the test of the model's predictions.
        improvement_threshold: The standard errors by which the policy must outperform uniform
            actions, or else the status is `STALLED`.
        max_loss_ratio: The largest accepted ratio of the Bellman loss to its sampling noise.
    """

    relative_margin: float = 0.15
    margin: float = 0.6
    reward_headroom: float = 2.0
    rank_tolerance: float = 0.02
    inverse_norm_factor: float = 2.0
    search_blocks: int = 5
    search_steps: int = 10
    search_learning_rate: float = 0.3
    belief_points: int = 32
    test_fraction: float = 0.05
    max_test_episodes: int = 4096
    fit_test: FitTestConfig = FitTestConfig()  # noqa: RUF009
    improvement_threshold: float = 3.0
    max_loss_ratio: float = 2.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name != "fit_test" and not value >= 0:
                raise ValueError(f"{field.name} must be at least 0, but is {value}")
        if self.belief_points == 0 or self.rank_tolerance == 0:
            raise ValueError("belief_points and rank_tolerance must be positive")
