"""The base classes of learners' states and results."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp.core.formatting import format_fields
from jaxrl_bmdp.core.protocols import Cover, Policy
from jaxrl_bmdp.core.status import Status
from jaxrl_bmdp.io.tags import stored


@stored("core.state")
class State(struct.PyTreeNode):
    """What every algorithm carries from one step to the next. Each adds fields of its own.

    Attributes:
        key: The source of all later randomness.
        step: The number of steps done.
        episodes: The number of episodes started.
        status: The first failure so far.
    """

    key: Array
    step: Array
    episodes: Array
    status: Status

    @classmethod
    def first(cls, key: Array, **fields: Any) -> Self:
        """The state before any step, with the subclass's own `fields`."""
        zero = jnp.zeros((), jnp.int32)
        return cls(key=key, step=zero, episodes=zero, status=Status.healthy(), **fields)


@stored("core.result")
class Result(struct.PyTreeNode):
    """What every learner returns: an immutable pytree.

    Attributes:
        episodes: The count of every episode that the learner started, for any purpose.
        status: Whether the run succeeded, and if not, why and where.
    """

    episodes: Array
    status: Status

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(repr=False, **options)

    def __str__(self) -> str:
        return format_fields(self)

    def __repr__(self) -> str:
        name = type(self).__name__
        leaves = jax.tree.leaves((self.episodes, self.status))
        if is_traced(leaves) or not all(isinstance(leaf, Array | np.ndarray) for leaf in leaves):
            return f"{name}(...)"
        others = ", ".join(field.name for field in dataclasses.fields(self)[2:])
        episodes = np.asarray(self.episodes).tolist()
        return f"{name}(status={self.status.message!r}, episodes={episodes}, with {others})"


@stored("core.cover_result")
class CoverResult(Result):
    """The result of reward-free exploration."""

    cover: Cover


@stored("core.policy_result")
class PolicyResult(Result):
    """The result of a learner that maximises a reward."""

    policy: Policy
