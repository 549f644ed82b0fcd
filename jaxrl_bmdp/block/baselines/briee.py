"""BRIEE, a baseline: min-max representation learning inside LSVI-UCB."""

import math
from typing import Literal, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.control_flow import apply_if
from jaxrl_bmdp._utils.imputation import impute_rows
from jaxrl_bmdp._utils.random import derive_keys
from jaxrl_bmdp.block.baselines.linear_values import FeatureMap
from jaxrl_bmdp.block.baselines.lsvi import (
    DEFAULT_BATCH,
    DEFAULT_BONUS,
    LSVI,
    LSVIState,
    ReplayBuffer,
)
from jaxrl_bmdp.block.baselines.minimax import MinMaxGame, SoftmaxFeatures
from jaxrl_bmdp.block.exploration import Exploration
from jaxrl_bmdp.block.learner import check_training
from jaxrl_bmdp.block.presets import Projection
from jaxrl_bmdp.block.thresholds import Thresholds
from jaxrl_bmdp.core import driver
from jaxrl_bmdp.core.driver import RunOptions
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.results import PolicyResult
from jaxrl_bmdp.core.status import Code, Status
from jaxrl_bmdp.core.training import Training
from jaxrl_bmdp.core.validation import check_env, check_size, get_observation_spec
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.clustering import find_clusters
from jaxrl_bmdp.representation.decoder import Decoder
from jaxrl_bmdp.representation.networks import MLP, Linear, Scaler, check_network

# The decay removes the optimizer's noise from the features, where it would misclassify states.
_LEARNING_RATE = optax.linear_schedule(0.09, 0.0, transition_steps=24)
_DEFAULT_TRAINING = Training(
    optax.adamw(_LEARNING_RATE, weight_decay=1.0), steps=24, batch_size=2048, restarts=2
)
_PUBLISHED_TRAINING = Training(optax.sgd(0.01, momentum=0.99), steps=64, batch_size=512)
_GAMES_PER_DOUBLING = 4
_WARM_UP_HORIZON, _WARM_UP_EPISODES = 50, 10_000


@stored("block.briee")
class Briee(LSVI):
    """`briee` as an `init`/`step` pair. Each `step` collects, learns features, and replans."""

    game: MinMaxGame
    proposals: bool = struct.field(pytree_node=False)

    def create_features(self, spec: jax.ShapeDtypeStruct) -> FeatureMap:
        decoder = Decoder.create((self.game.decoder,), spec, self.num_states)
        return SoftmaxFeatures(decoder, jnp.float32(1))

    def has_separated_codes(self, state: LSVIState) -> Array:
        assert isinstance(state.values.features, SoftmaxFeatures)
        return ~state.values.features.decoder.is_network

    def _propose_clusters(
        self, decoder: Decoder, obs: Array, row_count: Array
    ) -> tuple[Decoder, Array]:
        """The decoder of the well-separated clusters, and whether the observations have those."""
        filled = jnp.float32(jnp.arange(self.capacity) < row_count)
        scaler = Scaler.fit(obs, filled)
        points = jax.vmap(scaler)(obs).reshape(self.capacity, -1)
        clusters = find_clusters(
            points, filled, self.num_states, self.thresholds.cluster_separation
        )
        proposal = decoder.replace(kind=jnp.int32(0), scaler=scaler, classifier=clusters.classifier)
        return proposal, (clusters.num_clusters > 1) | (clusters.max_variance == 0)

    def _is_training_step(self, step: Array) -> Array:
        """Whether the game is played: a few times for each doubling of the data, and at the end."""
        batches = self.count_rows(step) // (2 * self.batch)
        power_of_two = 1 << (31 - jax.lax.clz(batches))
        period = jnp.maximum(power_of_two // _GAMES_PER_DOUBLING, 1)
        return self.game.published | (step % period == 0) | (step == self.iterations)

    def _select_played_rows(
        self, data: ReplayBuffer, row_count: Array, num_actions: int
    ) -> tuple[ReplayBuffer, Array]:
        """Overwrites the padding in `data`. Also returns `[n]` whether a row ends its episode."""
        is_filled = jnp.arange(self.capacity) < row_count
        actions, is_played, continues = data.unpack_actions(is_filled, num_actions)
        rows = data.replace(actions=actions, next_obs=impute_rows(data.next_obs, continues))
        rows, has_ended = impute_rows((rows, ~continues), is_played)
        return jax.vmap(optax.tree.where)(is_filled, rows, data), is_filled & has_ended

    def update_features(self, key: Array, state: LSVIState) -> tuple[FeatureMap, Status]:
        row_count, (horizon, num_actions) = (
            self.count_rows(state.step),
            state.values.weights.shape[:2],
        )

        def update_layer(
            inputs: tuple[Array, SoftmaxFeatures, ReplayBuffer],
        ) -> tuple[SoftmaxFeatures, Array]:
            layer, features, data = inputs
            data, has_ended = self._select_played_rows(data, row_count, num_actions)
            decoder, is_clustered = features.decoder, jnp.bool(False)
            if self.proposals:
                proposal, is_clustered = self._propose_clusters(decoder, data.obs, row_count)
                decoder = optax.tree.where(is_clustered, proposal, decoder)
            inverse_temperature = jnp.where((layer == 0) & self.game.published, jnp.float32(10), 1)

            def learn_features(previous: SoftmaxFeatures) -> SoftmaxFeatures:
                return self.game.learn_features(
                    derive_keys(key, layer), previous, data, has_ended, row_count, num_actions
                )

            features = apply_if(
                ~is_clustered & self._is_training_step(state.step),
                learn_features,
                SoftmaxFeatures(decoder, inverse_temperature),
            )
            return features, jnp.isfinite(features(data.obs[0])).all()

        layers = (jnp.arange(horizon), state.values.features, state.buffers)
        features, finite = jax.lax.map(update_layer, layers)
        return features, state.status.flag(~finite.all(), Code.DIVERGED, finite.argmin())


def briee(
    key: Array,
    env: Environment,
    *,
    num_states: int,
    episodes: int,
    batch: int | None = None,
    bonus: float | None = None,
    decoder: nn.Module | None = None,
    optimizer: optax.GradientTransformation | None = None,
    training: Training | None = None,
    proposals: bool | None = None,
    preset: Literal["authors"] | None = None,
    exploration: Exploration | None = None,
    thresholds: Thresholds | None = None,
    **options: Unpack[RunOptions],
) -> PolicyResult:
    """Finds a policy with BRIEE, a baseline that explores by optimism and needs no cover.

    Each iteration collects data for every layer, learns features from which any function of the
    next observation is linearly predictable, and plans by LSVI-UCB. Rewards should be from 0 to 1.
    The policy returned is greedy for the values without the bonus. Returns are discounted by
    `env.discount`, if it has one.

    Reference: Zhang, Song, Uehara, Wang, Agarwal and Sun, "Efficient Reinforcement Learning in
    Block MDPs: A Model-free Representation Learning Approach", ICML 2022.

    Args:
        num_states: A bound on the number of latent states in one layer.
        episodes: The maximum number of episodes.
        batch: The episodes for each layer in each iteration.
        bonus: The factor on the optimistic bonus; by default 1, and H / 5 in the preset.
        decoder: A linen module from one observation to `[num_states]` logits.
        optimizer: An optax optimizer, in place of the one in `training`.
        training: The optimizer, steps and batch size of each half of a round, and the restarts
            of its minimisation.
        proposals: Whether well-separated clusters are used, where they exist, in place of training.
            By default they are, unless a decoder or a preset is given.
        preset: "authors" gives the settings of their code. Other options override its parts.
        exploration: An `Exploration` whose priorities replace the elliptical bonus.
        thresholds: The `Thresholds` of clustering and of the status.

    >>> import jaxrl_bmdp as jb
    >>> env = jb.envs.comb_lock(jax.random.key(0), horizon=5, num_actions=3)
    >>> jb.briee(jax.random.key(1), env, num_states=3, episodes=2000)
    PolicyResult(status='ok', episodes=2000, with policy)
    """
    checked, size = check_env(env), check_size("num_states", num_states)
    if preset not in (None, "authors"):
        raise ValueError(f"preset must be None or 'authors', but is {preset!r}")
    proposals = (decoder is None and preset is None) if proposals is None else bool(proposals)
    # A linear discriminator has less variance, and suffices wherever a linear decoder does.
    discriminator = Linear(1) if decoder is None else MLP(1, (32,), "tanh")
    game = MinMaxGame(Linear(size), discriminator, _DEFAULT_TRAINING, 2, 0.01, False)
    default_batch, default_bonus = DEFAULT_BATCH, DEFAULT_BONUS
    if preset is not None:
        game = MinMaxGame(
            Projection(size), MLP(1, (256, 256), "tanh"), _PUBLISHED_TRAINING, 30, 0.01, True
        )
        default_batch, default_bonus = 50, checked.horizon / 5
    game = game.replace(
        decoder=game.decoder if decoder is None else decoder,
        training=check_training(game.training if training is None else training, optimizer),
    )
    check_network("decoder", game.decoder, get_observation_spec(checked), size, "num_states")
    algorithm = Briee.create(
        checked,
        num_states=size,
        episodes=episodes,
        batch=default_batch if batch is None else batch,
        bonus=default_bonus if bonus is None else bonus,
        exploration=exploration,
        thresholds=thresholds,
        optimistic_prior=preset is None,
        game=game,
        proposals=proposals,
    )
    if game.published and checked.horizon >= _WARM_UP_HORIZON:
        warm_up = math.ceil(_WARM_UP_EPISODES / (checked.horizon * algorithm.batch))
        algorithm = algorithm.replace(uniform_iterations=warm_up)
    return driver.run(algorithm, key, env, **options)
