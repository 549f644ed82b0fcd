"""What `solve` carries from one stage to the next."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp.block.solve.bounds import Assessment
from jaxrl_bmdp.block.solve.buffer import ReplayBuffer
from jaxrl_bmdp.block.solve.counts import TransitionCounts
from jaxrl_bmdp.core.results import State
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.encoder import Encoder

type Scalar = Any
"""A Python number at first, and an array in a state."""

NO_LIMIT = 2**30
_EXAMPLES_PER_CODE = 4


@dataclasses.dataclass(frozen=True)
class TableSizes:
    """All that determines the shapes of a `LearnedTables`.

    Attributes:
        spec: The shape and type of one observation.
        module: See `Encoder`, as for `uses_inputs`.
        codes: The capacity for codes (K).
        edges: The capacity for edges (E).
    """

    spec: jax.ShapeDtypeStruct
    horizon: int
    num_actions: int
    module: nn.Module
    uses_inputs: bool
    codes: int
    edges: int


@stored("solve.learned_tables")
class LearnedTables(struct.PyTreeNode):
    """All that has been learned.

    Attributes:
        is_layered: `[K]` whether a code has dynamics of its own in each layer.
        examples: `[K, k, ...]` a few observations of each code.
    """

    encoder: Encoder
    counts: TransitionCounts
    is_layered: Array
    examples: Array
    assessment: Assessment

    @classmethod
    def create(cls, sizes: TableSizes) -> LearnedTables:
        """Empty tables."""
        shape = (sizes.horizon, sizes.num_actions, sizes.codes)
        return cls(
            Encoder.create(sizes.module, sizes.uses_inputs, sizes.spec, *shape),
            TransitionCounts.create(*shape, sizes.edges),
            jnp.zeros(sizes.codes, bool),
            jnp.zeros((sizes.codes, _EXAMPLES_PER_CODE, *sizes.spec.shape), sizes.spec.dtype),
            Assessment.create(sizes.horizon, sizes.codes),
        )

    @property
    def sizes(self) -> TableSizes:
        spec = jax.ShapeDtypeStruct(self.examples.shape[2:], self.examples.dtype)
        (horizon, edges), encoder = self.counts.counts.shape, self.encoder
        network = (encoder.module, encoder.uses_inputs)
        return TableSizes(spec, horizon, self.counts.num_actions, *network, encoder.capacity, edges)


@jit(static_argnames="sizes")
def enlarge_tables(tables: LearnedTables, sizes: TableSizes) -> LearnedTables:
    """The same contents, in tables of capacities that are no smaller."""

    def paste(empty: Array, filled: Array) -> Array:
        return jax.lax.dynamic_update_slice(empty, filled, (0,) * empty.ndim)

    return jax.tree.map(paste, LearnedTables.create(sizes), tables)


@stored("solve.schedule")
class Schedule(struct.PyTreeNode):
    """The scalars that decide what the next stage does. Episode counts exclude a warm start's.

    Attributes:
        target: The episode count at which the stage ends.
        prior_episodes: The episodes behind a warm start.
        first_fit: The episode count before which the encoder stays as it is.
        next_fit: The episode count at which the codebook is next refitted.
        last_discovery: The episode count at the latest fit that gained a code.
        next_training: The same as `next_fit` for the network, if it `needs_training`.
        training_count: How often the network was trained.
        is_confirming: Whether the next fit is discarded unless it gains codes, since the present
            ones already give an ok result.
        planned_fraction: The fraction of episodes that follow the assessment's plans.
        return_excess: An upper bound on the mean return of the stage's episodes that followed the
            policy, less the lower bound on its value. A negative one contradicts the model.
        code_gain: The codes that the stage's fit added, or -1 if it had no fit.
    """

    target: Scalar
    prior_episodes: Scalar
    first_fit: Scalar
    next_fit: Scalar
    last_discovery: Scalar
    next_training: Scalar
    training_count: Scalar
    needs_training: Scalar
    is_confirming: Scalar
    planned_fraction: Scalar
    return_excess: Scalar
    code_gain: Scalar
    is_finished: Scalar


@stored("solve.limits")
class Limits(struct.PyTreeNode):
    """The arguments of `solve` that set no shape. As arrays, they share one compiled program.

    Attributes:
        episodes: The most episodes to play.
        tolerance: The regret bound at which to stop. See `SolveConfig`.
        num_states: The most codes in one layer, or `NO_LIMIT`.
        can_grow: Whether full tables grow.
    """

    episodes: Scalar
    tolerance: Scalar
    num_states: Scalar
    can_train: Scalar
    can_share_layers: Scalar
    can_grow: Scalar


@stored("solve.state")
class SolveState(State):
    """The state of `solve` between two stages."""

    tables: LearnedTables
    buffer: ReplayBuffer
    schedule: Schedule
    limits: Limits
