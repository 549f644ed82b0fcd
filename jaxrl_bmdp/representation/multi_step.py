"""Trains an encoder's network on pairs of observations that lie several steps apart."""

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp._utils.scatter import gather_rows
from jaxrl_bmdp._utils.trees import PyTree
from jaxrl_bmdp.core.training import Training, train_parameters
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.representation.encoder import Encoder
from jaxrl_bmdp.representation.networks import MLP, Scaler, apply_network, make_initializer
from jaxrl_bmdp.representation.objectives import EncodedBatch, Objective, compute_label_loss

_HIDDEN = (32,)


class MultiStepBatch(EncodedBatch):
    """An `EncodedBatch`, whose encodings are the softmax of the network's features.

    Attributes:
        features: `[2, B, K]` those features, for the earlier and the later observation.
        layers: `[B]` the layer of the earlier observation and of the action.
        offsets: `[B]` the number of steps between the two observations.
        rewards: `[B]` the action's reward, standardized.
    """

    features: Array
    layers: Array
    offsets: Array
    rewards: Array


class MultiStepInverseKinematics(struct.PyTreeNode):
    """The default objective of `solve`: -log p(a_t | φ(x_t), φ(x_{t+k}), k), and a reward loss.

    The logits are a network that all layers share, plus a linear map for each layer. The reward is
    linear in φ(x_t), for each layer and action.
    """

    horizon: int = struct.field(pytree_node=False)
    max_offset: int = struct.field(pytree_node=False)

    def init(self, key: Array, num_features: int, num_labels: int) -> PyTree:
        keys = [make_philox_key(key, stream) for stream in range(3)]
        inputs = jnp.zeros(2 * num_features + self.max_offset, jnp.float32)
        shapes = (
            (2 * self.horizon, 2 * num_features + 1, num_labels),
            (self.horizon, num_features + 1, num_labels),
        )
        tables = (0.1 * jax.random.normal(keys[i], shapes[i], jnp.float32) for i in range(2))
        return MLP(num_labels, _HIDDEN).init(keys[2], inputs), *tables

    def compute_loss(self, params: PyTree, batch: EncodedBatch) -> Array:
        assert isinstance(batch, MultiStepBatch)
        shared, action_weights, reward_weights = params
        pairs, ones = jnp.hstack(batch.features), jnp.ones((len(batch.labels), 1), jnp.float32)

        def apply_linear(weights: Array, indices: Array, inputs: Array) -> Array:
            return (gather_rows(weights, indices) * jnp.hstack([inputs, ones])[..., None]).sum(1)

        offsets = jax.nn.one_hot(batch.offsets - 1, self.max_offset, dtype=jnp.float32)
        head = jax.vmap(MLP(action_weights.shape[2], _HIDDEN).apply, in_axes=(None, 0))
        logits = jnp.asarray(head(shared, jnp.hstack([pairs, offsets])))
        logits += apply_linear(action_weights, 2 * batch.layers + (batch.offsets > 1), pairs)
        pair_weights = jax.lax.collapse(reward_weights.swapaxes(1, 2), 0, 2)[..., None]
        pair_indices = batch.layers * logits.shape[1] + batch.labels
        rewards = apply_linear(pair_weights, pair_indices, batch.features[0])[:, 0]
        action_loss = compute_label_loss(logits.T[:, None], ones.T, batch.labels)
        return action_loss + optax.huber_loss(rewards, batch.rewards).mean()


def train_network(
    key: Array,
    encoder: Encoder,
    data: Trajectories,
    count: Array,
    objective: Objective,
    training: Training,
    max_offset: int,
) -> Encoder:
    """Trains the network afresh on the even episodes among the first `count` of `data`.

    The odd episodes stay unseen, so that memorized labels cannot pass the codebook's tests.
    Offsets are log-uniform from 1 to `max_offset`.
    """
    num_actions = encoder.num_actions
    sample_key, network_key, objective_key, batch_key = derive_keys(key, 0, (4,))
    draws = jax.random.uniform(
        make_philox_key(sample_key), (3, training.steps * training.batch_size), jnp.float32
    )
    is_played = data.is_played
    lengths, weights = is_played.sum(1, dtype=jnp.int32), jnp.float32(is_played.ravel())
    episodes = 2 * jnp.int32(draws[0] * ((count + 1) // 2))
    layers = jnp.int32(draws[1] * lengths[episodes])
    limits = jnp.minimum(lengths[episodes] - layers, max_offset)
    offsets = jnp.minimum(jnp.int32((limits + 1) ** draws[2]), limits)
    rewards = Scaler.fit(data.rewards.ravel(), weights)
    frequencies = jnp.bincount(data.actions.ravel(), weights, length=num_actions) / weights.sum()

    def compute_loss(params: PyTree, rows: tuple[Array, ...]) -> Array:
        episodes, layers, offsets = rows
        observations = data.observations[episodes, jnp.stack([layers, layers + offsets])]
        features = jax.vmap(jax.vmap(lambda obs: apply(params[0], obs)))(observations)
        earlier, later = jax.nn.softmax(features)
        actions, reward = data.actions[episodes, layers], rewards(data.rewards[episodes, layers])
        batch = MultiStepBatch(
            earlier, later, actions, jnp.float32(frequencies), features, layers, offsets, reward
        )
        return objective.compute_loss(params[1], batch)

    def apply(variables: PyTree, obs: Array) -> Array:
        return apply_network(encoder.module, variables, encoder.scaler, obs)

    spec = jax.ShapeDtypeStruct(data.observations.shape[2:], data.observations.dtype)
    variables = make_initializer(encoder.module, spec)(network_key)
    size = jax.eval_shape(apply, variables, spec).size
    params = (variables, objective.init(objective_key, size, num_actions))
    params = train_parameters(
        batch_key, compute_loss, params, (episodes, layers, offsets), training
    )
    return encoder.replace(variables=params[0], is_trained=jnp.bool(True))
