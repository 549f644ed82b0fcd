"""BRIEE's representation learning: a min-max game between features and discriminators."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.block.baselines.linear_values import solve_ridge
from jaxrl_bmdp.block.baselines.lsvi import ReplayBuffer
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.core.training import Loss, Training, train_parameters
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.representation.decoder import Decoder
from jaxrl_bmdp.representation.evidence import EPSILON
from jaxrl_bmdp.representation.networks import ScaledNetwork, apply_network


@stored("block.softmax_features")
class SoftmaxFeatures(struct.PyTreeNode):
    """The softmax of a network decoder's logits, or any other decoder's one-hot code."""

    decoder: Decoder
    inverse_temperature: Array

    def __call__(self, obs: Array) -> Array:
        decoder = self.decoder

        def compute_softmax() -> Array:
            logits = apply_network(decoder.modules[0], decoder.variables[0], decoder.scaler, obs)
            return jax.nn.softmax(self.inverse_temperature * logits)

        def compute_one_hot() -> Array:
            return jax.nn.one_hot(decoder.compute_cell(obs), len(decoder.codes), dtype=jnp.float32)

        return jax.lax.cond(decoder.is_network, compute_softmax, compute_one_hot)


@stored("block.min_max_game")
class MinMaxGame(struct.PyTreeNode):
    """Finds the features φ that solve min over φ, max over f and φ' of error(φ, f) - error(φ', f).

    The error is that of a ridge regression of a discriminator f(x') on onehot(a) ⊗ φ(x). A slow
    distractor is a predictable f too, and would occupy the features. So by default the error of a
    regression on φ(x) alone is subtracted, which leaves the part of f that depends on the action.

    Attributes:
        rounds: The number of discriminators. Each takes one maximisation and one minimisation.
        penalty: The ridge penalty.
        published: Whether to play the authors' game: with the plain error, unscaled observations,
            no warm start, and a temperature of 0.1 in the first layer.
    """

    decoder: nn.Module = struct.field(pytree_node=False)
    discriminator: nn.Module = struct.field(pytree_node=False)
    training: Training
    rounds: int = struct.field(pytree_node=False)
    penalty: float = struct.field(pytree_node=False)
    published: bool = struct.field(pytree_node=False)

    def _compute_errors(self, features: Array, actions: Array, targets: Array) -> Array:
        """`[K]` the mean squared error of ridge regression for each column of `targets`."""
        # The weights are optimal, so no gradient is lost by holding them constant.
        weights = jax.lax.stop_gradient(solve_ridge(features, actions, targets, self.penalty)[0])
        joint = (actions[:, :, None] * features[:, None]).reshape(len(features), -1)
        return ((joint @ weights.reshape(joint.shape[1], -1) - targets) ** 2).mean(0)

    def learn_features(
        self,
        key: Array,
        previous: SoftmaxFeatures,
        data: ReplayBuffer,
        has_ended: Array,
        row_count: Array,
        num_actions: int,
    ) -> SoftmaxFeatures:
        """Plays the game on the first `row_count` rows of `data`.

        Args:
            has_ended: `[n]` whether a row ends its episode. Every discriminator is 0 there.
        """
        filled = jnp.float32(jnp.arange(len(data.obs)) < row_count)
        standardize = not self.published
        encoder = ScaledNetwork.create(self.decoder, data.obs, standardize, filled)
        discriminator = ScaledNetwork.create(self.discriminator, data.next_obs, standardize, filled)
        actions = jax.nn.one_hot(data.actions, num_actions, dtype=jnp.float32) * filled[:, None]

        def discriminate(variables: PyTree, next_obs: Array, has_ended: Array) -> Array:
            return jnp.where(
                has_ended[:, None], 0, jnp.tanh(discriminator.apply(variables, next_obs))
            )

        def compute_loss(variables: PyTree, batch: PyTree) -> Array:
            obs, actions, targets = batch
            features = jax.nn.softmax(previous.inverse_temperature * encoder.apply(variables, obs))
            errors = self._compute_errors(features, actions, targets)
            if not self.published:
                pooled = self._compute_errors(features, actions.sum(1, keepdims=True), targets)
                # The reward keeps its plain error, because values depend on all of it.
                errors -= pooled * (jnp.arange(len(errors)) < self.rounds)
            return errors.sum()

        def train_on_rows(key: Array, loss: Loss[PyTree], params: PyTree, rows: PyTree) -> PyTree:
            return train_parameters(key, loss, params, rows, self.training, rows=row_count)

        def maximize_gap(key: Array, incumbent: PyTree, competes: Array) -> tuple[PyTree, Array]:
            """A rival decoder, and the `[n, 1]` values of a discriminator that it predicts best."""

            def compute_negative_gap(params: PyTree, batch: PyTree) -> Array:
                rows = (*batch[:2], discriminate(params[1], *batch[2:]))
                return compute_loss(params[0], rows) - competes * compute_loss(incumbent, rows)

            keys = (make_philox_key(key, 0), make_philox_key(key, 1), derive_keys(key, 2))
            params = (encoder.init(keys[0]), discriminator.init(keys[1]))
            rows = (data.obs, actions, data.next_obs, has_ended)
            rival, variables = train_on_rows(keys[2], compute_negative_gap, params, rows)
            return rival, discriminate(variables, *rows[2:])

        def minimize_error(key: Array, warm_starts: list[PyTree], targets: Array) -> PyTree:
            """The best of `training.restarts` decoders: from `warm_starts`, then random ones."""
            rows, count = (data.obs, actions, targets), self.training.restarts
            indices = range(len(warm_starts), count)
            starts = [*warm_starts, *(encoder.init(make_philox_key(key, i)) for i in indices)]

            def train_restart(variables: PyTree) -> tuple[PyTree, Array]:
                variables = train_on_rows(derive_keys(key, 0), compute_loss, variables, rows)
                return variables, compute_loss(variables, rows)

            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts[:count])
            variables, losses = jax.vmap(train_restart)(stacked)
            return take(variables, jnp.argmin(jnp.where(jnp.isnan(losses), jnp.inf, losses)))

        def play_round(index: Array, carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
            variables, targets = carry
            max_key, min_key = derive_keys(key, index, (2,))
            # By default the first round has no incumbent: against a warm start, its discriminator
            # would omit what is already learned.
            rival, values = maximize_gap(max_key, variables, (index > 0) | self.published)
            targets = targets.at[:, index].set(values[:, 0])
            return minimize_error(min_key, [variables, rival], targets), targets

        # The reward is the last target, because at the last layer it may be the only signal.
        rewards = data.rewards * jax.lax.rsqrt(filled @ data.rewards**2 / row_count + EPSILON)
        targets = jnp.pad(rewards[:, None], ((0, 0), (self.rounds, 0)))
        is_warm = previous.decoder.is_network & (not self.published)
        random = encoder.init(make_philox_key(key, self.rounds))
        initial = optax.tree.where(is_warm, previous.decoder.variables[0], random)
        variables, _ = jax.lax.fori_loop(0, self.rounds, play_round, (initial, targets))
        decoder = previous.decoder.replace(scaler=encoder.scaler)
        return previous.replace(decoder=decoder.with_network(variables))
