"""The thresholds of the MusIK family."""

import dataclasses

from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.thresholds import SelectionThresholds


@stored("block.thresholds")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Thresholds(SelectionThresholds):
    """The thresholds of the MusIK family: those of `SelectionThresholds`, and these.

    Attributes:
        standard_errors: The half-width of the confidence intervals on visitation probabilities.
        rollout_bonus: The bias, in standard errors, towards the roll-out policy that already
            targets a code. 0 gives the paper's argmax.
        coverage_ratio: A cover is contradicted if it reaches a code with less than this fraction of
            the probability that was observed when it was fitted, minus `coverage_tolerance`.
        coverage_tolerance: Allows for a network's overfitting to the rows of that fit.
        min_samples_per_label: A code with fewer rows than this for each label is undersampled.
        max_undersampled_fraction: A fit with a larger fraction of its rows in undersampled codes
            has stalled.
    """

    standard_errors: float = 3.0
    rollout_bonus: float = 3.0
    coverage_ratio: float = 0.75
    coverage_tolerance: float = 0.05
    min_samples_per_label: float = 2.5
    max_undersampled_fraction: float = 0.25
