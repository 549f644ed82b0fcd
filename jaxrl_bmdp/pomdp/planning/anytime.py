"""The infinite-horizon planner that runs on the host, and tightens both bounds without end."""

import functools
import time
from collections.abc import Iterator

import numpy as np

from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.planning.controllers import Nodes, extract_vectors
from jaxrl_bmdp.pomdp.planning.fixed_point import Deadline
from jaxrl_bmdp.pomdp.planning.lower_bound import LowerBound
from jaxrl_bmdp.pomdp.planning.regions import RegionModel, make_region_model
from jaxrl_bmdp.pomdp.planning.results import Iterate, StoppingRule
from jaxrl_bmdp.pomdp.planning.upper_bound import UpperBound
from jaxrl_bmdp.pomdp.policies import BeliefPolicy, make_stationary_policy

# The upper bound does not improve the policy, so it gets this fraction of the lower bound's time.
_UPPER_TIME_RATIO = 0.5
# Bellman equations are solved to these fractions of the current gap and of the target gap.
_GAP_FRACTION, _TOLERANCE_FRACTION = 1e-3, 1e-2


def _make_policy(model: Model, regions: RegionModel, controller: list[Nodes]) -> BeliefPolicy:
    return make_stationary_policy(model, *extract_vectors(regions, controller))


def generate_iterates(model: Model, rule: StoppingRule) -> Iterator[Iterate]:
    """Yields the best controller and bounds so far, after each iteration on either bound."""
    # The search for regions may take half of the remaining time.
    regions = make_region_model(model, Deadline((time.monotonic() + rule.deadline.instant) / 2))
    min_tolerance = _TOLERANCE_FRACTION * rule.get_tolerance(0, 0)
    first_tolerance = _GAP_FRACTION * max(abs(regions.rewards.max()), rule.reward_unit)
    upper = UpperBound(regions, first_tolerance, rule.deadline)
    lower = LowerBound(regions, upper.q_values.argmax(1), first_tolerance, rule.deadline)
    seconds = {lower: 0.0, upper: 0.0}
    while True:
        value, controller = lower.best
        upper_bound = np.maximum(value, upper.value)
        yield Iterate(
            value, upper_bound, functools.partial(_make_policy, model, regions, controller)
        )
        # A gap that huge penalties dominate says nothing about the accuracy that is needed.
        gap = min(upper_bound - value, max(abs(upper_bound), rule.reward_unit))
        bound = upper if seconds[upper] < _UPPER_TIME_RATIO * seconds[lower] else lower
        start_time = time.monotonic()
        bound.improve_bound(max(_GAP_FRACTION * gap, min_tolerance))
        seconds[bound] += time.monotonic() - start_time
