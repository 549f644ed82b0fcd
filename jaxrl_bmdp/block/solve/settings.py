"""The options of `solve` and `solve_offline`, and the static sizes that follow from them."""

import math
from typing import Any, Self

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp.block.exploration import CheckedExploration
from jaxrl_bmdp.block.solve.buffer import ReplayBuffer
from jaxrl_bmdp.block.solve.config import SolveConfig
from jaxrl_bmdp.block.solve.solution import Solution
from jaxrl_bmdp.block.solve.state import (
    NO_LIMIT,
    LearnedTables,
    Limits,
    Schedule,
    SolveState,
    TableSizes,
)
from jaxrl_bmdp.core.training import Training
from jaxrl_bmdp.core.validation import check_size, make_jit_argument
from jaxrl_bmdp.representation.encoder import MAX_INPUTS
from jaxrl_bmdp.representation.features import CHUNK_SIZE
from jaxrl_bmdp.representation.networks import MLP, convert_to_float, infer_output_shape
from jaxrl_bmdp.representation.objectives import CheckedObjective, Objective, check_methods

_NETWORK = MLP(16, (32,))
_STEPS = 800
_OPTIMIZER = optax.adamw(optax.linear_schedule(0.02, 0.002, _STEPS), weight_decay=0.5)
_INITIAL_CODES, _INITIAL_EDGES = 64, 1024
_MIN_BUFFER, _MAX_BUFFER = 256, 8192
_DTYPES = {bool: np.bool, int: np.int32, float: np.float32}
_LANES, _MAX_LANES, _CODES_PER_LANE = 16, 128, 64


class SolveSettings(struct.PyTreeNode):
    """The arguments of `solve`, which see."""

    num_states: int | None = struct.field(pytree_node=False, default=None)
    episodes: int | None = struct.field(pytree_node=False, default=None)
    decoder: nn.Module | None = struct.field(pytree_node=False, default=None)
    optimizer: optax.GradientTransformation | None = struct.field(pytree_node=False, default=None)
    proposals: bool = struct.field(pytree_node=False, default=True)
    gradients: bool = struct.field(pytree_node=False, default=True)
    multi_step: bool = struct.field(pytree_node=False, default=True)
    share_layers: bool = struct.field(pytree_node=False, default=True)
    config: SolveConfig = struct.field(pytree_node=False, default=SolveConfig())
    objective: Objective | None = None
    exploration: CheckedExploration | None = None
    warm_start: Solution | None = None

    @property
    def episode_limit(self) -> int:
        return min(self.episodes or self.config.max_episodes, NO_LIMIT)

    @property
    def module(self) -> nn.Module:
        return _NETWORK if self.decoder is None else self.decoder

    @property
    def training(self) -> Training:
        return Training(self.optimizer or _OPTIMIZER, steps=_STEPS, batch_size=512)

    def check_options(self, spec: jax.ShapeDtypeStruct) -> Self:
        """These settings ready for `jit`, if they suit observations like `spec`."""
        if not self.gradients and (not self.proposals or self.decoder or self.objective):
            raise ValueError(
                "gradients is False, but proposals=False, decoder and objective all need the "
                "network; leave gradients True"
            )
        if not isinstance(self.config, SolveConfig):
            raise TypeError(f"config must be a SolveConfig, but is {self.config!r}")
        if self.optimizer is not None:
            check_methods("optimizer", self.optimizer, "init", "update")
        sizes: dict[str, Any] = {
            name: check_size(name, getattr(self, name))
            for name in ("num_states", "episodes")
            if getattr(self, name) is not None
        }
        checked = self.replace(**sizes)
        if self.decoder and len(shape := infer_output_shape("decoder", self.decoder, spec)) != 1:
            raise ValueError(f"decoder must map one observation to a vector, but gives {shape}")
        if self.objective is None:
            return checked
        check_methods("objective", self.objective, "init", "compute_loss")
        return checked.replace(objective=CheckedObjective(make_jit_argument(self.objective), False))

    def get_batch_size(self, code_capacity: int) -> int:
        """The episodes between two plans. Large tables make plans expensive, so they get more."""
        lanes = min(max(code_capacity // _CODES_PER_LANE, _LANES), _MAX_LANES)
        return max(min(lanes, self.episode_limit // 8), 1)

    def get_buffer_capacity(self, spec: jax.ShapeDtypeStruct, horizon: int) -> int:
        """The episodes that the replay buffer holds."""
        features = min(jax.eval_shape(convert_to_float, spec).size, MAX_INPUTS)
        words = max(features, spec.size * spec.dtype.itemsize // 4)
        steps = min(self.config.buffer_steps, self.config.buffer_words // words)
        episodes = steps // (horizon + 1) // CHUNK_SIZE * CHUNK_SIZE
        return min(max(episodes, _MIN_BUFFER), _MAX_BUFFER)

    def get_table_sizes(
        self, spec: jax.ShapeDtypeStruct, horizon: int, num_actions: int, can_grow: bool
    ) -> TableSizes:
        """The initial sizes. Tables that cannot grow have room for `num_states` a layer."""
        codes, edges = _INITIAL_CODES, _INITIAL_EDGES
        if not can_grow and (states := self.num_states):
            needed = min(states * (horizon + 1), max(4 * states, 2048))
            codes = max(codes, 2 ** math.ceil(math.log2(needed + 1)))
            pairs = needed * num_actions
            edges = max(edges, 2 * pairs, min(pairs * states + 1, 4096))
        return TableSizes(spec, horizon, num_actions, self.module, self.proposals, codes, edges)

    def create_state(
        self, key: Array, sizes: TableSizes, buffer_capacity: int, can_grow: bool
    ) -> SolveState:
        """The state before any episode."""
        config, limit = self.config, self.episode_limit
        limits = Limits(
            episodes=limit,
            tolerance=config.tolerance if self.episodes is None else config.budget_tolerance,
            num_states=min(self.num_states or NO_LIMIT, NO_LIMIT),
            can_train=self.gradients,
            can_share_layers=self.share_layers,
            can_grow=can_grow,
        )
        training = min(config.training_episodes, limit // 2)
        schedule = Schedule(
            target=min(CHUNK_SIZE, limit // 2),
            prior_episodes=0,
            first_fit=0,
            next_fit=0,
            last_discovery=0,
            next_training=training if self.proposals else training // 8,
            training_count=0,
            needs_training=not self.proposals,
            is_confirming=False,
            planned_fraction=0.0,
            return_excess=math.inf,
            code_gain=0,
            is_finished=False,
        )
        schedule, limits = jax.tree.map(lambda x: np.array(x, _DTYPES[type(x)]), (schedule, limits))
        return _create_state(key, schedule, limits, sizes, buffer_capacity)


@jit(static_argnames=("sizes", "buffer_capacity"))
def _create_state(
    key: Array, schedule: Schedule, limits: Limits, sizes: TableSizes, buffer_capacity: int
) -> SolveState:
    tables = LearnedTables.create(sizes)
    buffer = ReplayBuffer.create(sizes.spec, sizes.horizon, buffer_capacity)
    return SolveState.first(key, tables=tables, buffer=buffer, schedule=schedule, limits=limits)
