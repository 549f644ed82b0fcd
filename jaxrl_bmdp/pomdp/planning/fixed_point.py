"""Bounds on the fixed point of a discounted Bellman operator, for NumPy and JAX arrays."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl_bmdp._utils.control_flow import run_while

# A change of fewer than this many units in the last place is attributed to rounding.
_ROUNDING_ULPS = 4


@dataclasses.dataclass(frozen=True)
class Deadline:
    """An instant of `time.monotonic`, which may be infinity."""

    instant: float

    def has_passed(self) -> bool:
        return time.monotonic() >= self.instant

    def raise_if_passed(self) -> None:
        """Raises `TimeoutError`, to abandon an iteration whose result would come too late."""
        if self.has_passed():
            raise TimeoutError


NO_DEADLINE = Deadline(math.inf)


def get_reward_unit(rewards: Any) -> Any:
    """The smallest non-zero magnitude among `rewards`, which huge penalties do not affect."""
    magnitudes = abs(rewards)
    return (magnitudes + (magnitudes == 0) * magnitudes.max()).min()


def bound_fixed_point(
    operator: Callable[[Any], Any],
    initial: Any,
    discount: float,
    tolerance: Any,
    deadline: Deadline = NO_DEADLINE,
) -> tuple[Any, Any]:
    """Iterates `operator` until its fixed point is known to within `tolerance`, or to `deadline`.

    Returns:
        MacQueen's lower and upper bounds on the fixed point, which hold after any iteration.
    """
    precision, scale = np.finfo(initial.dtype), discount / (1 - discount)
    # After this many iterations, `initial` has no influence and any change is rounding error.
    max_iterations = min(2 * math.log(precision.max) / (1 - discount), 2**31 - 1)

    def apply_operator(carry: tuple) -> tuple:
        previous, values = carry[0], operator(carry[0])
        changes = values - previous
        # The rounding error of one huge value would otherwise loosen the bounds on all others.
        changes *= abs(changes) > _ROUNDING_ULPS * precision.eps * abs(values)
        return values, scale * changes.min(), scale * changes.max(), carry[-1] + 1

    def is_unfinished(carry: tuple) -> Any:
        _, low, high, iteration = carry
        return (high - low > tolerance) & (iteration < max_iterations) & (not deadline.has_passed())

    values, low, high, _ = run_while(is_unfinished, apply_operator, apply_operator((initial, 0)))
    return values + low, values + high
