"""The HOMER authors' form of the contrastive objective: a network with a Gumbel-softmax layer."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp.block.function_classes import NeuralFunctionClass
from jaxrl_bmdp.block.presets import ADAM, Preset
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.core.training import Training, fit_with_restarts, split_held_out, train_parameters
from jaxrl_bmdp.representation.datasets import Dataset
from jaxrl_bmdp.representation.decoder import Decoder
from jaxrl_bmdp.representation.networks import MLP, Linear, ScaledNetwork
from jaxrl_bmdp.representation.objectives import Contrastive
from jaxrl_bmdp.representation.selection import DecoderSearchResult

_CLASSIFIER = MLP(1, (56,), "leaky_relu")


def make_authors_preset(num_states: int, num_actions: int) -> Preset:
    """Linear codes and action values. A fixed number of steps replaces early stopping."""
    training = Training(ADAM, steps=4000, batch_size=32, restarts=10)
    return Preset(Linear(num_states), Linear(num_actions), training)


def train_classifier(
    key: Array, function_class: NeuralFunctionClass, data: Dataset, previous: Decoder
) -> DecoderSearchResult:
    """Trains the later decoder inside the classifier: without the bottleneck, then with it."""
    module, training, size = function_class.decoder, function_class.training, data.num_codes
    earlier_encoder, later_encoder = (
        ScaledNetwork.create(module, view, function_class.standardize) for view in data.views
    )
    (earlier, later), row_count = data.views, len(data.labels)
    actions = jax.nn.one_hot(data.labels, data.num_labels, dtype=jnp.float32)
    negatives = jax.random.randint(make_philox_key(key, 0), (row_count,), 0, row_count, jnp.int32)
    noise = jax.random.gumbel(make_philox_key(key, 1), (row_count, 2, size), jnp.float32)
    rows = (earlier, actions, jnp.stack([later, later[negatives]], axis=1), noise)
    rows = data.select_running(rows, view=1)

    def compute_loss(params: PyTree, batch: PyTree, bottleneck: bool = True) -> Array:
        earlier, actions, pairs, noise = batch
        context = jnp.concatenate([earlier_encoder.apply(params[0], earlier), actions], axis=1)

        def compute_class_loss(later: Array, noise: Array, is_real: Array) -> Array:
            encoding = later_encoder.apply(params[1], later)
            encoding = jax.nn.softmax(encoding + noise) if bottleneck else encoding
            inputs = jnp.concatenate([context, encoding], axis=1)
            logits = jax.vmap(_CLASSIFIER.apply, in_axes=(None, 0))(params[2], inputs)
            return optax.sigmoid_binary_cross_entropy(logits, is_real).mean()

        classes = jnp.float32([1, 0])
        return jax.vmap(compute_class_loss, in_axes=(1, 1, 0))(pairs, noise, classes).mean()

    def pretrain_parameters(key: Array) -> PyTree:
        keys = derive_keys(key, 0, (4,))
        classifier = _CLASSIFIER.init(keys[2], jnp.zeros(2 * size + data.num_labels, jnp.float32))
        params = (earlier_encoder.init(keys[0]), later_encoder.init(keys[1]), classifier)
        loss = partial(compute_loss, bottleneck=False)
        return train_parameters(keys[3], loss, params, split_held_out(rows)[0], training)

    params, loss = fit_with_restarts(
        derive_keys(key, 2), compute_loss, pretrain_parameters, rows, training
    )
    search = function_class.score_later_decoder(
        data, previous, later_encoder, params[1], Contrastive(conditional=False)
    )
    return search.replace(diverged=jnp.isinf(loss))
