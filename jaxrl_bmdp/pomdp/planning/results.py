"""What a planner reports, and when it stops."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from flax import struct

from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.planning.fixed_point import Deadline
from jaxrl_bmdp.pomdp.policies import BeliefPolicy, PolicyGraph

_DEFAULT_RELATIVE_TOLERANCE = 1e-4
_RELATIVE_ROUNDING_ERROR = 1e-12


@stored("pomdp.plan")
class Plan(struct.PyTreeNode):
    """What `plan` returns. Values are expected discounted returns from the start.

    Attributes:
        policy: A `PolicyGraph` for a finite horizon and integer observations, and otherwise a
            `BeliefPolicy`.
        value: A lower bound on the value of `policy`, and so on the optimum. For a `PolicyGraph`
            it is that value itself, and for real observations an estimate of it.
        exact: Whether every reachable belief was searched, so that the policy is optimal.
        upper_bound: An upper bound on the value of any policy.
    """

    policy: PolicyGraph | BeliefPolicy
    value: Any
    exact: bool = struct.field(pytree_node=False)
    upper_bound: Any = math.inf


class Iterate(NamedTuple):
    """The bounds after one iteration. The policy is built only for the last, since it is large."""

    value: Any
    upper_bound: Any
    make_policy: Callable[[], PolicyGraph | BeliefPolicy]


@dataclasses.dataclass(frozen=True)
class StoppingRule:
    """Stops at `deadline`, or when the bounds are within `tolerance`.

    Attributes:
        tolerance: If `None`, a fraction of the bounds' magnitude, limited by the next two.
        reward_unit: The smallest magnitude to use, for a value near zero.
        return_range: The largest, for rewards that share a large offset.
    """

    deadline: Deadline
    tolerance: float | None
    reward_unit: float
    return_range: float

    def get_tolerance(self, value: float, upper_bound: float) -> float:
        """The gap at which the given bounds count as converged."""
        if self.tolerance is not None:
            return self.tolerance
        magnitude = max(abs(value), abs(upper_bound), self.reward_unit)
        tolerance = _DEFAULT_RELATIVE_TOLERANCE * min(magnitude, self.return_range)
        return tolerance + _RELATIVE_ROUNDING_ERROR * magnitude

    def should_stop(self, value: float, upper_bound: float) -> bool:
        is_converged = upper_bound - value <= self.get_tolerance(value, upper_bound)
        return is_converged or self.deadline.has_passed()
