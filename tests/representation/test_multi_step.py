"""The pairs on which the network of `solve` is trained."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxrl_bmdp as jb
from jaxrl_bmdp.representation.encoder import Encoder
from jaxrl_bmdp.representation.multi_step import train_network

EPISODES, HORIZON, MAX_OFFSET = 6, 5, 3


class Identity(nn.Module):
    def __call__(self, obs):
        return obs


def test_pairs_span_every_offset_within_the_even_episodes():
    batches = []

    class RecordingObjective:
        def init(self, key, num_features, num_labels):
            return ()

        def compute_loss(self, params, batch):
            jax.debug.callback(batches.append, batch)
            return jnp.float32(0)

    observations = np.indices((EPISODES, HORIZON + 1), np.int32).transpose(1, 2, 0)
    actions = observations[:, :-1].sum(-1, dtype=np.int32) % 2
    data = jax.tree.map(jnp.asarray, jb.Trajectories(observations, actions, np.float32(actions)))

    @jax.jit
    def train(key):
        encoder = Encoder.create(
            Identity(), False, jax.ShapeDtypeStruct((2,), "i4"), HORIZON, 2, 2, 2
        )
        training = jb.Training(optax.sgd(0.1), steps=1, batch_size=512)
        train_network(key, encoder, data, EPISODES, RecordingObjective(), training, MAX_OFFSET)

    train(jax.random.key(0))
    jax.effects_barrier()
    (batch,) = batches
    earlier, later = np.asarray(batch.features)
    assert set(earlier[:, 0]) == {0, 2, 4}
    assert set(batch.offsets.tolist()) == {1, 2, 3}
    np.testing.assert_array_equal(later - earlier, np.outer(batch.offsets, [0, 1]))
    np.testing.assert_array_equal(batch.labels, earlier.sum(1) % 2)
