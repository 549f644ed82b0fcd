"""What `solve` returns."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.block.solve.counts import TransitionCounts
from jaxrl_bmdp.block.solve.model import SparseModel, invert_codes
from jaxrl_bmdp.core.measurement import ValueBounds
from jaxrl_bmdp.core.memory import check_memory
from jaxrl_bmdp.core.policies import Uniform, switch
from jaxrl_bmdp.core.protocols import Policy, Reward
from jaxrl_bmdp.core.results import Result
from jaxrl_bmdp.core.tabular import LatentModel
from jaxrl_bmdp.core.validation import check_index
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.decoder import Decoder
from jaxrl_bmdp.representation.encoder import Encoder
from jaxrl_bmdp.representation.indexing import ABSENT

UNIFORM = -1
"""The entry of `CodePolicy.actions` for a uniformly random action."""


@stored("solve.layer_decoders")
class LayerDecoders(struct.PyTreeNode):
    """The encoder of a solution in format version 1: a stack of one `Decoder` for each layer."""

    decoders: Decoder

    def assign_code(self, obs: Array, layer: ArrayLike, previous: object = None) -> Array:
        return take(self.decoders, layer)(obs)

    def compute_probabilities(self, obs: Array) -> Array:
        raise ValueError(
            "this solution has separate codes in each layer, so it has no features that layers "
            "share; use decode, or solve again with it as warm_start"
        )


@stored("solve.diagnostics")
class Diagnostics(struct.PyTreeNode):
    """Statistics of each of the H layers.

    Attributes:
        episodes: The number of episodes that the layer's model rests on.
        log_loss: The leave-one-out log-loss, in nats, of predicting the layer's action from the
            codes before and after it.
        chance: The same without the code after it. A layer that ignores the action has a
            `log_loss` no lower than this.
        codes: The number of codes that the layer uses.
    """

    episodes: Array
    log_loss: Array
    chance: Array
    codes: Array


@stored("solve.code_policy")
class CodePolicy(struct.PyTreeNode):
    """Encodes the observation, and looks up the action in `[H, K]` `actions`.

    Its memory is the previous code and action, which resolve an ambiguous observation.
    """

    encoder: Encoder | LayerDecoders
    actions: Array

    @property
    def horizon(self) -> int:
        return self.actions.shape[-2]

    def init(self, key: Array) -> tuple[Array, Array]:
        return jnp.int32(ABSENT), jnp.int32(0)

    def act(
        self, key: Array, memory: tuple[Array, Array], obs: Array, layer: Array
    ) -> tuple[Array, tuple[Array, Array]]:
        code = self.encoder.assign_code(obs, layer, memory)
        action = jnp.asarray(self.actions)[layer, code]
        if key is not None and isinstance(self.encoder, Encoder):
            random_action = Uniform(self.encoder.num_actions).act(key, (), obs, layer)[0]
            action = jnp.where(action == UNIFORM, random_action, action)
        return action, (code, action)


@stored("solve.model_cover")
class ModelCover(struct.PyTreeNode):
    """A cover whose policies are planned on a learned model when they are requested.

    Attributes:
        layer_codes: `[H + 1, S]` the encoder's code for each index of each layer, or `ABSENT`.
    """

    encoder: Encoder | LayerDecoders
    model: SparseModel
    layer_codes: Array

    @property
    def horizon(self) -> int:
        return self.model.horizon

    @property
    def num_states(self) -> int:
        return self.layer_codes.shape[-1]

    def policy(self, layer: ArrayLike, index: ArrayLike) -> Policy:
        check_index("layer", layer, self.horizon)
        check_index("index", index, self.num_states)
        targets = jnp.asarray(self.layer_codes)[layer]
        if is_traced(index):  # One plan for all targets serves a whole batch of indices.
            actions = self.model.plan_routes(layer, targets)[index]
        else:
            actions = self.model.plan_routes(layer, targets[index][None])[0]
        return switch(CodePolicy(self.encoder, actions), Uniform(self.model.num_actions), at=layer)


@stored("solve.solution")
class Solution(Result):
    """The result of `solve`.

    Attributes:
        policy: The best policy for the environment's reward.
        cover: Policies that reach each code of each layer.
        value_bounds: Bounds on the policy's value and on the optimum.
        diagnostics: Statistics of each layer.
        code_examples: The observations behind `examples`.
        counts: The data from which `warm_start=` continues.
    """

    policy: CodePolicy
    cover: ModelCover
    value_bounds: ValueBounds
    diagnostics: Diagnostics
    code_examples: Array
    counts: TransitionCounts | None

    @property
    def model(self) -> LatentModel:
        """The learned model, over the codes of `decode`. An unused code has rows of zeros."""
        cover = self.cover
        size = cover.horizon * cover.num_states**2 * cover.model.num_actions
        check_memory(2 * size, "use solution.cover.model, which is sparse")
        return self._map_seeds(lambda cover: cover.model.densify(cover.layer_codes), cover)

    @property
    def examples(self) -> Array:
        """`[H + 1, S, k, ...]` a few observations of each code in use."""

        def gather(tables: tuple[Array, Array]) -> Array:
            examples, codes = map(jnp.asarray, tables)
            return examples[jnp.arange(len(codes))[:, None] % len(examples), codes]

        return self._map_seeds(gather, (self.code_examples, self.cover.layer_codes))

    def _map_seeds[T, U](self, function: Callable[[T], U], argument: T) -> U:
        """Applies `function`, to each seed if this is a vmapped batch of solutions."""
        for _ in range(jnp.ndim(self.episodes)):
            function = jax.vmap(function)
        return function(argument)

    def _flatten_batch(self, obs: ArrayLike) -> tuple[Array, tuple[int, ...]]:
        shape, obs = self.code_examples.shape[3:], jnp.asarray(obs, self.code_examples.dtype)
        batch = obs.shape[: max(obs.ndim - len(shape), 0)]
        if obs.shape != batch + shape:
            raise ValueError(f"obs must end in the shape {shape}, but has shape {obs.shape}")
        return obs.reshape(-1, *shape), batch

    def decode(self, layer: ArrayLike, obs: ArrayLike) -> Array:
        """The code of `obs`, which may have leading batch axes, at a `layer` from 0 to H.

        Each layer numbers its codes from 0. An observation of none of them gets the last.
        """
        check_index("layer", layer, self.cover.horizon + 1)
        observations, batch = self._flatten_batch(obs)
        return _decode_batch(self.cover, layer, observations).reshape(batch)

    def encode(self, obs: ArrayLike) -> Array:
        """`[..., K]` real features of one observation or a batch, comparable across layers.

        They are the probabilities of the K codes that all layers share.
        """
        observations, batch = self._flatten_batch(obs)
        return _encode_batch(self.cover.encoder, observations).reshape(*batch, -1)

    def plan(self, reward: Reward | ArrayLike) -> Policy:
        """The best policy for a new reward, planned on the learned model with no new episodes.

        Args:
            reward: An `[H, S, A]` array over codes, or a function `(layer, obs, action, next_obs)`
                like that of `psdp`, which is averaged over `examples`. The environment's
                discount applies to either.
        """
        model = self.cover.model
        if callable(reward):
            rewards = _evaluate_reward(model, jnp.asarray(self.code_examples), reward)
        else:
            rewards = _expand_reward(self.cover, jnp.asarray(reward, jnp.float32))
        rewards = jnp.where(model.probabilities > 0, rewards, 0)
        if model.reward_weights is not None:
            rewards *= model.reward_weights[:, None]
        if not is_traced(rewards) and not jnp.isfinite(rewards).all():
            raise ValueError("reward must be finite, but gives NaN or infinity")
        return self.policy.replace(actions=model.replace(rewards=rewards).plan_actions())


@jit
def _decode_batch(cover: ModelCover, layer: ArrayLike, observations: Array) -> Array:
    codes = jax.vmap(lambda obs: cover.encoder.assign_code(obs, layer))(observations)
    indices = invert_codes(cover.layer_codes[layer], cover.model.num_codes)[codes]
    return jnp.minimum(indices, cover.num_states - 1)


@jit
def _encode_batch(encoder: Encoder | LayerDecoders, observations: Array) -> Array:
    return jax.vmap(encoder.compute_probabilities)(observations)


def _expand_reward(cover: ModelCover, rewards: Array) -> Array:
    """`[H, E]` the reward of each edge, from `[H, S, A]` rewards."""
    model = cover.model
    if rewards.shape != (expected := (cover.horizon, cover.num_states, model.num_actions)):
        raise ValueError(
            f"reward must be a function or have shape {expected}, "
            f"which is [horizon, num_states, num_actions], but has shape {rewards.shape}"
        )
    sources, actions = jnp.divmod(model.pairs, model.num_actions)

    def expand(rewards: Array, codes: Array) -> Array:
        rows = invert_codes(codes, model.num_codes)[sources]
        return rewards.at[rows, actions].get(mode="fill", fill_value=0)

    return jax.vmap(expand)(rewards, cover.layer_codes[:-1])


def _evaluate_reward(model: SparseModel, examples: Array, reward: Reward) -> Array:
    """`[H, E]` the mean of a reward function over the examples of each edge."""
    sources, actions = jnp.divmod(model.pairs, model.num_actions)

    def average(layer: Array, source: Array, action: Array, successor: Array) -> Array:
        before = examples[layer % len(examples), source]
        after = examples[(layer + 1) % len(examples), successor]
        rewards = jax.vmap(functools.partial(reward, layer), (0, None, 0))(before, action, after)
        if rewards.ndim != 1:
            raise ValueError(f"reward must return a scalar, but gives shape {rewards.shape[1:]}")
        return rewards.astype(jnp.float32).mean()

    def evaluate_layer(layer: Array) -> Array:
        return jax.vmap(average, (None, 0, 0, 0))(layer, sources, actions, model.successors)

    return jax.lax.map(evaluate_layer, jnp.arange(model.horizon))
