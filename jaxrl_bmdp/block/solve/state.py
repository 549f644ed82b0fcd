"""What `solve` carries from one stage to the next."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.control_flow import get_namespace, is_traced, to_host
from jaxrl_bmdp._utils.trees import make_full
from jaxrl_bmdp.block.solve.assessment import PLAN_COUNT, PolicyEvaluation
from jaxrl_bmdp.block.solve.buffer import ReplayBuffer
from jaxrl_bmdp.block.solve.counts import TransitionCounts
from jaxrl_bmdp.core.measurement import ReturnStatistics, ValueBounds
from jaxrl_bmdp.core.results import State
from jaxrl_bmdp.core.status import Status
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.encoder import MAX_CLUSTERS, Encoder

type Scalar = Any
"""A NumPy scalar in a plain call, and a traced array under `jit`."""

_CODEBOOK_GROWTH, _EXACT_GROWTH = 4, 8  # Each growth costs a compilation, and a fit is quadratic.
_MAX_TABLE_CELLS = 2**26
_EXAMPLES_PER_CODE = 4


@dataclasses.dataclass(frozen=True)
class TableSizes:
    """All that determines the shapes of a `LearnedTables`.

    Attributes:
        spec: The shape and type of one observation.
        module: See `Encoder`, as for `uses_inputs`.
        codes: The capacity for codes (K).
        clusters: The capacity of the codebook, which is at most K.
        edges: The capacity for edges (E).
    """

    spec: jax.ShapeDtypeStruct
    horizon: int
    num_actions: int
    module: nn.Module
    uses_inputs: bool
    codes: int
    clusters: int
    edges: int


@stored("solve.learned_tables")
class LearnedTables(struct.PyTreeNode):
    """All that has been learned.

    Attributes:
        is_layered: `[K]` whether a code has dynamics of its own in each layer.
        examples: `[K, k, ...]` a few observations of each code.
        plans: `[P, H, K]` the policy's actions, then the optimal actions of perturbed models.
    """

    encoder: Encoder
    counts: TransitionCounts
    is_layered: Array
    examples: Array
    plans: Array

    @classmethod
    def create(cls, sizes: TableSizes) -> LearnedTables:
        """Empty tables."""
        shape = (sizes.horizon, sizes.num_actions, sizes.codes)
        return cls(
            Encoder.create(sizes.module, sizes.uses_inputs, sizes.spec, *shape, sizes.clusters),
            TransitionCounts.create(*shape, sizes.edges),
            make_full((sizes.codes,), False, bool),
            make_full((sizes.codes, _EXAMPLES_PER_CODE, *sizes.spec.shape), 0, sizes.spec.dtype),
            make_full((PLAN_COUNT, sizes.horizon, sizes.codes), 0, jnp.int32),
        )

    @property
    def sizes(self) -> TableSizes:
        spec = jax.ShapeDtypeStruct(self.examples.shape[2:], self.examples.dtype)
        (horizon, edges), encoder = self.counts.counts.shape, self.encoder
        network = (encoder.module, encoder.uses_inputs)
        capacities = (encoder.capacity, len(encoder.codebook.bias), edges)
        return TableSizes(spec, horizon, self.counts.num_actions, *network, *capacities)


def enlarge_tables(tables: LearnedTables, sizes: TableSizes) -> LearnedTables:
    """The same contents, in tables of capacities that are no smaller."""

    def paste(empty: Array, filled: Array) -> Array:
        if is_traced((empty, filled)):
            return jax.lax.dynamic_update_slice(empty, filled, (0,) * empty.ndim)
        table = np.array(empty)
        table[tuple(map(slice, filled.shape))] = filled
        return jax.device_put(table)

    return jax.tree.map(paste, LearnedTables.create(sizes), tables)


def grow_tables(tables: LearnedTables, codes: bool, edges: bool) -> LearnedTables | None:
    """Tables with more room for `codes` and for `edges`, or None past the size limit."""
    sizes, is_exact = tables.sizes, bool(tables.encoder.is_exact)
    capacity = sizes.codes * (_EXACT_GROWTH if is_exact else _CODEBOOK_GROWTH) ** int(codes)
    # Each action of a code gets room for one edge at once.
    edge_capacity = max(sizes.edges * 4 ** int(edges), capacity * sizes.num_actions)
    clusters = sizes.clusters if is_exact else min(capacity, MAX_CLUSTERS)
    sizes = dataclasses.replace(sizes, codes=capacity, clusters=clusters, edges=edge_capacity)
    cells = sizes.horizon * max(sizes.codes * sizes.num_actions, sizes.edges)
    return enlarge_tables(tables, sizes) if cells <= _MAX_TABLE_CELLS else None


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
        needs_reset: Whether the next stage learns from the buffer alone.
        is_codebook_full: Whether the latest fit found more codes than there is room for.
        planned_fraction: The fraction of episodes that follow the tables' plans.
        code_gain: The codes that the stage's fit added, or -1 if it had no fit.
        is_last: Whether the stage is the last that learns, or the test that follows it.
        is_testing: Whether the stage only measures the policy.
        outcome: The status that the model supports, if the test confirms it.
        test_count: The number of tests so far.
        acts_uniformly: Whether the last test measured the policy to be worse than uniform actions.
    """

    target: Scalar
    next_training: Scalar
    needs_training: Scalar
    outcome: Status
    prior_episodes: Scalar = np.int32(0)
    first_fit: Scalar = np.int32(0)
    next_fit: Scalar = np.int32(0)
    last_discovery: Scalar = np.int32(0)
    training_count: Scalar = np.int32(0)
    is_confirming: Scalar = np.False_
    needs_reset: Scalar = np.False_
    is_codebook_full: Scalar = np.False_
    planned_fraction: Scalar = np.float32(0)
    code_gain: Scalar = np.int32(0)
    is_last: Scalar = np.False_
    is_testing: Scalar = np.False_
    test_count: Scalar = np.int32(0)
    acts_uniformly: Scalar = np.False_
    is_finished: Scalar = np.False_


@stored("solve.state")
class SolveState(State):
    """The state of `solve` between two stages.

    Attributes:
        returns: Those of the latest stage's episodes that followed the policy.
        uniform_returns: Those of the first stage, whose actions are uniform.
        bounds: The result of the latest test of the policy.
    """

    tables: LearnedTables
    buffer: ReplayBuffer
    schedule: Schedule
    assessment: PolicyEvaluation
    returns: ReturnStatistics
    uniform_returns: ReturnStatistics
    bounds: ValueBounds

    def restore_tables(
        self, encoder: Encoder, counts: TransitionCounts, examples: Array
    ) -> SolveState:
        """This initial state, with the tables of an earlier run."""
        # The other two fields are placeholders, which the first review replaces.
        tables: LearnedTables = self.tables.replace(
            encoder=encoder, counts=counts, examples=examples
        )
        capacities = {
            name: max(getattr(self.tables.sizes, name), getattr(tables.sizes, name))
            for name in ("codes", "clusters", "edges")
        }
        prior = to_host(counts.starts).sum().astype(jnp.int32)
        # A fit on fewer episodes than this would lose codes for lack of evidence.
        first_fit = get_namespace(prior).minimum(prior, self.buffer.capacity) // 2
        return self.replace(
            tables=enlarge_tables(tables, dataclasses.replace(tables.sizes, **capacities)),
            schedule=self.schedule.replace(prior_episodes=prior, first_fit=first_fit),
        )
