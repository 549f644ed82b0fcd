"""The thresholds of clustering and model selection."""

import dataclasses
import math
import numbers

from jaxrl_bmdp.representation.evidence import LOG_BAYES_FACTOR_THRESHOLD


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelectionThresholds:
    """The thresholds of the decoder search. Evidence is a log Bayes factor, in nats.

    Attributes:
        significant_evidence: The evidence at which a dependence counts as real. Independent data
            exceed a value t with probability at most exp(-t).
        cluster_separation: The minimum distance between two cluster means, in within-cluster
            standard deviations.
        residual_evidence: A fitted affine decoder ends the search only if the evidence for a
            dependence that it misses is below this.
        replacement_margin: The gain in evidence that a candidate needs to replace a decoder.
        held_out_tolerance: The loss of held-out evidence allowed to a candidate that is not a
            network.
    """

    significant_evidence: float = LOG_BAYES_FACTOR_THRESHOLD
    cluster_separation: float = 5.0
    residual_evidence: float = 1.0
    replacement_margin: float = 1.0
    held_out_tolerance: float = 3.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"{name} must be a finite number of at least 0, but is {value!r}")
