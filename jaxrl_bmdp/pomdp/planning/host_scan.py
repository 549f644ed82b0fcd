"""A replacement for `jax.lax.scan` that returns to the host at each step, to check a deadline."""

import math
import operator
import time
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxrl_bmdp.pomdp.planning.fixed_point import Deadline

# A loop gets this long after its compilation, which may by itself have exceeded a short timeout.
MIN_SECONDS = 0.5

_call_jitted = jax.jit(operator.call)


def scan_until(
    deadline: Deadline, function: Partial, carry: Any, inputs: tuple, *, reverse: bool = False
) -> tuple[Any, Any]:
    """Like `jax.lax.scan` on concrete arrays, but raises `TimeoutError` at `deadline`."""
    function, order = jax.device_put(function), -1 if reverse else 1
    outputs, earliest_end = [], math.inf
    for row in zip(*(np.asarray(array)[::order] for array in inputs), strict=True):
        if time.monotonic() >= earliest_end:
            deadline.raise_if_passed()
        carry, output = _call_jitted(function, carry, row)
        outputs.append(jax.device_get(output))
        earliest_end = min(earliest_end, time.monotonic() + MIN_SECONDS)
    return carry, jax.tree.map(lambda *rows: np.stack(rows[::order]), *outputs)
