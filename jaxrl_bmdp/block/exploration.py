"""The protocol for a user's rule of data collection."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp.core.validation import make_jit_argument
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.objectives import check_methods, check_shape


class Exploration(Protocol):
    """A rule that decides, from visit counts, where a learner collects its next episodes."""

    def compute_priorities(self, key: Array, visit_counts: Array) -> Array:
        """Returns finite, non-negative priorities with the shape of the float32 `visit_counts`.

        The MusIK family passes `[num_states]` counts, one for the target of each cover policy, and
        rolls in with each policy in proportion to its priority. Learners that explore by optimism
        pass `[codes, actions]` counts, and use the priorities as the bonus.
        """


@stored("block.checked_exploration")
class CheckedExploration(struct.PyTreeNode):
    """An `Exploration` that can be passed to `jit`, and whose output is checked."""

    exploration: Any

    def compute_priorities(self, key: Array, visit_counts: Array) -> tuple[Array, Array]:
        """Returns the priorities, and whether they are valid. Invalid ones are replaced by ones."""
        priorities = self.exploration.compute_priorities(key, visit_counts)
        check_shape("exploration.compute_priorities", priorities, visit_counts.shape)
        priorities = jnp.asarray(priorities, jnp.float32)
        is_valid = (jnp.isfinite(priorities) & (priorities >= 0)).all()
        return jnp.where(is_valid, priorities, 1), is_valid


def check_exploration(exploration: Any, shape: tuple[int, ...]) -> CheckedExploration | None:
    """Returns `exploration` ready for `jit`, if it follows the protocol for counts of `shape`."""
    if isinstance(exploration, CheckedExploration | None):
        return exploration
    check_methods("exploration", exploration, "compute_priorities")
    checked = CheckedExploration(make_jit_argument(exploration))
    jax.eval_shape(lambda: checked.compute_priorities(jax.random.key(0), jnp.zeros(shape, "f4")))
    return checked
