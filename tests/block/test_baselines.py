import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import optax
import pytest

import jaxrl_bmdp as jb
from jaxrl_bmdp.block.baselines.linear_values import solve_ridge
from jaxrl_bmdp.block.baselines.lsvi import LSVI
from jaxrl_bmdp.representation.networks import Linear
from tests.block.environments import (
    KEYS,
    SIZES,
    make_diamonds,
    make_lock,
    make_pure_noise,
    measure_alpha,
    measure_return,
)


def test_homer_covers_the_lock_and_fails_on_pure_noise():
    assert measure_alpha(make_lock(), jb.homer(KEYS[1], make_lock(), **SIZES)).min() > 0.9
    assert jb.homer(KEYS[1], make_pure_noise(), **SIZES).status.code == jb.Code.STALLED


@pytest.mark.slow
def test_the_authors_homer_covers_diamonds_when_it_searches_by_psdp():
    training = jb.Training(optax.adam(0.01), steps=400, batch_size=64, restarts=3)
    options = {"preset": "authors", "training": training, "search": "psdp"}
    result = jb.homer(KEYS[1], make_diamonds(), **SIZES, **options)
    assert result.episodes == 600 * (4 + 3 * 10)
    assert measure_alpha(make_diamonds(), result)[4] > 0.8
    assert measure_alpha(make_diamonds(), jb.homer(KEYS[1], make_diamonds(), **SIZES))[4] < 0.7


@hypothesis.given(st.integers(0, 1000))
def test_ridge_by_action_equals_ridge_on_the_kronecker_features(seed):
    rng = np.random.default_rng(seed)
    features, targets = np.float32(rng.random((30, 3))), np.float32(rng.random((30, 2)))
    actions = np.eye(4, dtype=np.float32)[rng.integers(4, size=30)]
    joint = (actions[:, :, None] * features[:, None]).reshape(30, -1)
    expected = np.linalg.solve(joint.T @ joint + np.eye(12), joint.T @ targets)
    weights = jax.jit(solve_ridge)(features, actions, targets, 1.0)[0]
    np.testing.assert_allclose(weights.reshape(12, 2), expected, atol=1e-4)


@pytest.mark.parametrize("dense", [False, True])
def test_briee_solves_the_lock(dense):
    env = make_lock(dense=dense)
    result = jb.briee(KEYS[1], env, num_states=3, episodes=2000)
    assert result.status.ok
    assert measure_return(env, result) == pytest.approx(
        float(jb.analysis.optimal_value(env)), abs=0.01
    )


def test_the_min_max_game_alone_solves_a_lock_with_distractors():
    env = jb.envs.comb_lock(KEYS[0], horizon=3, num_actions=3, distractors=10)
    # With the final reward alone, only the discriminators can teach the earlier layers.
    rewards = env.model.rewards * (env.model.rewards == 1)
    env = env.replace(model=env.model.replace(rewards=rewards))
    result = jb.briee(KEYS[1], env, num_states=3, episodes=4800, batch=200, proposals=False)
    assert result.status.ok
    assert measure_return(env, result) > 0.97


def test_briee_fails_on_pure_noise():
    assert not jb.briee(KEYS[1], make_pure_noise(), num_states=3, episodes=2000).status.ok


def test_optimism_solves_a_lock_that_uniform_exploration_cannot():
    env = jb.envs.tabular(jb.envs.comb_lock(KEYS[0], horizon=8))
    sizes = {"num_states": 3, "episodes": 6000}
    optimistic, uniform = (jb.lsvi_ucb(KEYS[1], env, **sizes, uniform=u) for u in (False, True))
    assert measure_return(env, optimistic) == 1
    assert optimistic.episodes == 5920
    assert measure_return(env, uniform) < 0.1
    assert uniform.status.code == jb.Code.STALLED


@pytest.mark.parametrize("optimistic_prior", [True, False])
def test_only_an_optimistic_prior_puts_untried_actions_first(optimistic_prior):
    env = jb.envs.tabular(jb.envs.comb_lock(KEYS[0], horizon=8))
    algorithm = LSVI.create(
        env, num_states=3, episodes=16, batch=2, bonus=1.0, optimistic_prior=optimistic_prior
    )
    state = algorithm.step(algorithm.init(KEYS[1], env), env)
    first, data = jb.take((state.values, state.buffers), 0)
    start = data.obs[0]
    tried = np.isin(range(10), data.actions[:2][data.obs[:2] == start])
    values = first.compute_values(start, env.horizon)
    assert (values[~tried].min() > values[tried].max()) == optimistic_prior


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 99}, r"episodes must be at least env.horizon \* batch = 100"),
        ({"bonus": -1.0}, "bonus must be finite and at least 0"),
        ({"preset": "paper"}, "preset must be None or 'authors'"),
        ({"decoder": Linear(2)}, "decoder must map one observation"),
    ],
)
def test_briee_names_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        jb.briee(KEYS[1], make_lock(), **({"num_states": 3, "episodes": 2000} | options))


def test_other_bad_input_is_named():
    with pytest.raises(ValueError, match="search must be 'greedy' or 'psdp'"):
        jb.homer(KEYS[1], make_lock(), **SIZES, search="best")
    with pytest.raises(ValueError, match=r"use briee, or envs.tabular"):
        jb.lsvi_ucb(KEYS[1], make_lock(), num_states=3, episodes=2000)
