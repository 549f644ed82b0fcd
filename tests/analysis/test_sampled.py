import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_bmdp as jb
from jaxrl_bmdp import analysis
from tests.toys import forward, random_model

KEY = jax.random.key(0)
MODEL = random_model(3, horizon=4, states=3)
ENV = jb.envs.block_mdp(MODEL.start, MODEL.transitions, MODEL.rewards, emission=jb.envs.Tabular())


class TabularPolicy(struct.PyTreeNode):
    actions: jax.Array

    def init(self, key):
        return ()

    def act(self, key, memory, obs, layer):
        return self.actions[layer, obs], memory


class TabularCover(struct.PyTreeNode):
    """A cover with `[layer, index, H, S]` actions."""

    actions: jax.Array
    horizon, num_states = 4, 3

    def policy(self, layer, index):
        return TabularPolicy(self.actions[layer, index])


def compute_exact_probabilities(cover):
    """`[layer, index, S]`."""
    rows = enumerate(cover.actions)
    return np.array([[forward(MODEL, each)[0][layer] for each in row] for layer, row in rows])


RANDOM_COVER = TabularCover(np.random.default_rng(0).integers(2, size=(4, 3, 4, 3), dtype=np.int32))


def test_the_best_routes_are_a_cover_with_alpha_one():
    routes = jax.jit(jax.vmap(lambda layer: ENV.model.routes(layer)[0]))(np.arange(4))
    quality = analysis.cover_quality(KEY, ENV, TabularCover(routes), episodes=4000)
    assert (1 - np.asarray(quality.alpha) <= 4 * np.asarray(quality.standard_error)).all()


@pytest.mark.parametrize("epsilon", [0.0, 0.4])
def test_alpha_is_the_worst_ratio_among_states_above_epsilon(epsilon):
    quality = analysis.cover_quality(KEY, ENV, RANDOM_COVER, epsilon=epsilon, episodes=4000)
    quality, reached = (
        jax.device_get(quality),
        compute_exact_probabilities(RANDOM_COVER).max(axis=1),
    )
    alpha = np.where(quality.best >= epsilon, reached / quality.best, 1).min(axis=1)
    assert alpha.min() < 0.9
    np.testing.assert_allclose(quality.reached, reached, atol=0.03)
    assert (np.abs(quality.alpha - alpha) <= 3 * quality.standard_error + 1e-6).all()


def test_the_standard_error_is_the_deviation_over_keys():
    runs = [
        analysis.cover_quality(jax.random.key(s), ENV, RANDOM_COVER, episodes=4000)
        for s in range(30)
    ]
    worst = np.argmin(runs[0].alpha)
    deviation = np.std([np.asarray(run.alpha)[worst] for run in runs])
    assert deviation == pytest.approx(np.asarray(runs[0].standard_error)[worst], rel=0.4)


def test_a_cover_uses_the_current_values_of_captured_variables():
    class ConstantCover:
        horizon, num_states = 4, 1

        def policy(self, layer, index):
            return TabularPolicy(jnp.full((4, 3), action))

    cover = ConstantCover()
    for action in (0, 1):
        quality = analysis.cover_quality(KEY, ENV, cover, episodes=4000)
        expected = forward(MODEL, np.full((4, 3), action))[0]
        np.testing.assert_allclose(quality.reached, expected, atol=0.03)


def test_a_layer_with_no_state_above_epsilon_is_covered():
    quality = analysis.cover_quality(KEY, ENV, RANDOM_COVER, epsilon=1.0, episodes=4000)
    assert quality.alpha.tolist() == [1] * 4
    assert quality.standard_error.tolist() == [0] * 4


def test_confusion_pairs_true_states_with_codes():
    fractions = compute_exact_probabilities(RANDOM_COVER)[2].mean(axis=0)
    table = analysis.confusion(
        KEY, ENV, RANDOM_COVER, lambda layer, obs: (obs + layer) % 3, layer=2
    )
    np.testing.assert_allclose(table, np.roll(np.diag(fractions), 2, axis=1), atol=0.03)
    assert float(analysis.decoder_accuracy(table)) == pytest.approx(1)
    merged = analysis.confusion(KEY, ENV, RANDOM_COVER, lambda layer, obs: jnp.int32(0), layer=2)
    assert float(analysis.decoder_accuracy(merged)) == pytest.approx(fractions.max(), abs=0.03)


@given(st.integers(0, 10_000), st.sampled_from([(3, 3), (2, 4), (4, 2)]))
def test_accuracy_is_that_of_the_best_relabelling(seed, shape):
    table = np.random.default_rng(seed).integers(1, 20, shape)
    wide = table if shape[0] <= shape[1] else table.T
    labellings = itertools.permutations(range(max(shape)), min(shape))
    best = max(wide[range(min(shape)), labels].sum() for labels in labellings)
    assert float(analysis.decoder_accuracy(table)) == pytest.approx(best / table.sum())


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="epsilon must be from 0 to 1"):
        analysis.cover_quality(KEY, ENV, RANDOM_COVER, epsilon=2)
    with pytest.raises(ValueError, match=r"table must be \[states, codes\]"):
        analysis.decoder_accuracy(np.ones(3))
    with pytest.raises(ValueError, match="layer must be from 0 to 3"):
        analysis.confusion(KEY, ENV, RANDOM_COVER, lambda layer, obs: obs, layer=4)
    with pytest.raises(ValueError, match="decode must return one integer code from 0 to 2"):
        analysis.confusion(KEY, ENV, RANDOM_COVER, lambda layer, obs: obs + 5, layer=2)
    with pytest.raises(ValueError, match="decode must return one integer code"):
        analysis.confusion(
            KEY, ENV, RANDOM_COVER, lambda layer, obs: jax.nn.one_hot(obs, 3), layer=2
        )
