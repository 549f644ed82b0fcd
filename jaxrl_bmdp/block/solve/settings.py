"""The options of `solve` and `solve_offline`, and the static sizes that follow from them."""

import math
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.control_flow import get_namespace, is_traced
from jaxrl_bmdp._utils.trees import make_full
from jaxrl_bmdp.block.exploration import CheckedExploration
from jaxrl_bmdp.block.solve.assessment import PolicyEvaluation
from jaxrl_bmdp.block.solve.buffer import ReplayBuffer
from jaxrl_bmdp.block.solve.config import SolveConfig
from jaxrl_bmdp.block.solve.solution import Solution
from jaxrl_bmdp.block.solve.state import LearnedTables, Schedule, SolveState, TableSizes
from jaxrl_bmdp.core.measurement import ReturnStatistics, ValueBounds
from jaxrl_bmdp.core.status import Status
from jaxrl_bmdp.core.training import Training
from jaxrl_bmdp.core.validation import check_size, make_jit_argument
from jaxrl_bmdp.representation.encoder import MAX_CLUSTERS, MAX_INPUTS
from jaxrl_bmdp.representation.features import CHUNK_SIZE
from jaxrl_bmdp.representation.networks import MLP, convert_to_float, infer_output_shape
from jaxrl_bmdp.representation.objectives import CheckedObjective, Objective, check_methods

_NETWORK = MLP(16, (32,))
_STEPS = 800
_OPTIMIZER = optax.adamw(optax.linear_schedule(0.02, 0.002, _STEPS), weight_decay=0.5)
_INITIAL_CODES, _INITIAL_EDGES = 64, 1024
_MIN_BUFFER, _MAX_BUFFER = 256, 8192
_MIN_BATCH_SIZE, MAX_BATCH_SIZE = 16, 128
MAX_EPISODES = 2**30


class SolveSettings(struct.PyTreeNode):
    """The arguments of `solve`, which see."""

    num_states: int | None = struct.field(pytree_node=False, default=None)
    episodes: Any = None
    decoder: nn.Module | None = struct.field(pytree_node=False, default=None)
    optimizer: optax.GradientTransformation | None = struct.field(pytree_node=False, default=None)
    proposals: bool = struct.field(pytree_node=False, default=True)
    gradients: bool = struct.field(pytree_node=False, default=True)
    multi_step: bool = struct.field(pytree_node=False, default=True)
    share_layers: bool = struct.field(pytree_node=False, default=True)
    config: SolveConfig = SolveConfig()
    objective: Objective | None = None
    exploration: CheckedExploration | None = None
    warm_start: Solution | None = None

    @property
    def episode_limit(self) -> Any:
        """An int, unless the budget is traced."""
        limit = self.config.max_episodes if self.episodes is None else self.episodes
        return jnp.int32(limit) if is_traced(limit) else min(int(limit), MAX_EPISODES)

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
            and not (name == "episodes" and is_traced(self.episodes))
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
        size = min(max(code_capacity // _INITIAL_CODES, _MIN_BATCH_SIZE), MAX_BATCH_SIZE)
        limit = self.episode_limit
        return _MIN_BATCH_SIZE if is_traced(limit) else max(min(size, limit // 8), 1)

    def get_buffer_capacity(self, spec: jax.ShapeDtypeStruct, horizon: int) -> int:
        """The episodes that the replay buffer holds."""
        features = min(jax.eval_shape(convert_to_float, spec).size, MAX_INPUTS)
        words = max(features, spec.size * spec.dtype.itemsize // 4)
        steps = min(self.config.buffer_steps, self.config.buffer_words // words)
        episodes = steps // (horizon + 1) // CHUNK_SIZE * CHUNK_SIZE
        return min(max(episodes, _MIN_BUFFER), _MAX_BUFFER)

    def get_table_sizes(
        self, spec: jax.ShapeDtypeStruct, horizon: int, num_actions: int, code_count: int | None
    ) -> TableSizes:
        """Sizes with room for twice `code_count` exact codes.

        If that is `None`, the tables cannot grow, and have room for `num_states` codes a layer.
        """
        codes, clusters, edges = _INITIAL_CODES, _INITIAL_CODES, _INITIAL_EDGES
        if code_count is None and (states := self.num_states):
            needed = min(states * (horizon + 1), max(4 * states, 2048))
            codes = max(codes, 2 ** math.ceil(math.log2(needed + 1)))
            pairs, clusters = needed * num_actions, min(codes, MAX_CLUSTERS)
            edges = max(edges, 2 * pairs, min(pairs * states + 1, 4096))
        while codes < 2 * (code_count or 0):
            codes, edges = 4 * codes, max(edges, 4 * codes * num_actions)
        network = (self.module, self.proposals)
        return TableSizes(spec, horizon, num_actions, *network, codes, clusters, edges)

    def create_state(self, key: Array, sizes: TableSizes, buffer_capacity: int) -> SolveState:
        """The state before any episode."""
        xp, limit = get_namespace((self.episodes, self.config)), self.episode_limit
        training = xp.minimum(self.config.training_episodes, limit // 2)
        status, zero = Status.healthy(), make_full((), 0, jnp.int32)
        infinity, negative = (make_full((), each, jnp.float32) for each in (np.inf, -np.inf))
        schedule = Schedule(
            target=xp.int32(xp.clip(limit // 4, self.get_batch_size(0), CHUNK_SIZE)),
            next_training=xp.int32(training if self.proposals else training // 8),
            needs_training=np.bool(not self.proposals),
            outcome=status,
        )
        return SolveState(
            key=key,
            step=zero,
            episodes=zero,
            status=status,
            tables=LearnedTables.create(sizes),
            buffer=ReplayBuffer.create(sizes.spec, sizes.horizon, buffer_capacity),
            schedule=schedule,
            assessment=PolicyEvaluation.create(),
            returns=ReturnStatistics.create(),
            uniform_returns=ReturnStatistics.create(),
            bounds=ValueBounds(negative, infinity, infinity, infinity, is_measured=True),
        )
