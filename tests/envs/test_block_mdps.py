import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_bmdp as jb
from jaxrl_bmdp.core import rollout
from jaxrl_bmdp.envs.pixels import MAZE
from tests.toys import forward, random_model

KEY = jax.random.key(0)
ENVIRONMENTS = {
    "lock": lambda key: jb.envs.comb_lock(key, horizon=3, num_actions=3, side_chain=True),
    "diamonds": lambda key: jb.envs.diamonds(key, count=3),
    "twins": jb.envs.twins,
    "random": lambda key: jb.envs.random_block_mdp(key, horizon=3, num_states=3, num_actions=2),
    "pixels": lambda key: jb.envs.pixel_world(key, horizon=3, layout=["S.", "LG"]),
}


@jax.jit
def sample_latent_transitions(env):
    """The layers, states, actions, next states and rewards of uniform play."""

    def record(before, actions, after):
        return before.state.layer, before.state.latent, actions, after.state.latent, after.reward

    return rollout.play_episodes(
        env, jb.Uniform(env.num_actions), rollout.start_episodes(KEY, env, 6000), record
    )[1]


def assert_within_sampling_error(observed, expected, variance, count):
    assert (np.abs(observed - expected) <= 5 * np.sqrt(variance / count) + 1e-5).all()


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_episodes_follow_the_latent_model(name):
    env = ENVIRONMENTS[name](KEY)
    model = jax.device_get(env.model)
    *cell, next_states, rewards = jax.device_get(sample_latent_transitions(env))
    counts, reward_sums = np.zeros(model.transitions.shape), np.zeros(model.rewards.shape)
    np.add.at(counts, (*cell, next_states), 1)
    np.add.at(reward_sums, tuple(cell), rewards)
    visits = counts.sum(-1)
    is_sampled = visits >= 100

    np.testing.assert_allclose(model.transitions.sum(-1), 1, atol=1e-5)
    assert not counts[model.transitions == 0].any()
    assert_within_sampling_error(visits[0].sum(-1) / 6000, model.start, 1 / 4, 6000)
    count = visits[is_sampled][:, None]
    assert_within_sampling_error(
        counts[is_sampled] / count, model.transitions[is_sampled], 1 / 4, count
    )
    variance = (model.rewards**2 * (1 / np.asarray(env.reward_chance) - 1))[is_sampled]
    assert_within_sampling_error(
        reward_sums[is_sampled] / visits[is_sampled], model.rewards[is_sampled], variance, count.T
    )


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_the_key_determines_the_instance(name):
    instances = [
        np.asarray(ENVIRONMENTS[name](jax.random.key(s)).model.transitions) for s in (0, *range(6))
    ]
    assert np.array_equal(instances[0], instances[1])
    assert not all(np.array_equal(instances[0], other) for other in instances[2:])


def test_in_diamonds_the_best_policies_for_the_middle_do_not_compose():
    env = jb.envs.diamonds(KEY)
    transitions, best = np.asarray(env.model.transitions), np.asarray(jb.analysis.best_reach(env))
    assert env.horizon == 21
    np.testing.assert_allclose(best[0::2, :2], [[1, 0]] * 11)
    np.testing.assert_allclose(best[1::2, :2], 0.6)
    correct_actions = transitions[..., 0].argmax(-1)
    assert (correct_actions[1::2, 0] != correct_actions[1::2, 1]).all()
    assert forward(env.model, correct_actions)[0][-1, 0] == pytest.approx(0.6**10)
    assert jb.analysis.optimal_value(env) == 1
    assert np.asarray(env.model.rewards).sum() == 1


@pytest.mark.parametrize("paid", [0, 1])
def test_twins_share_their_last_action_but_not_their_future(paid):
    env = jb.envs.twins(KEY, paid=paid)
    successors = np.asarray(env.model.transitions).argmax(-1)
    p, p_prime, dead = 0, 2, 2
    assert sorted(successors[0, 0]) == [0, 1]
    assert (successors[1, 1] - successors[1, 0]).tolist() == [2, 2]
    assert sorted(successors[2, p]) == [0, dead]
    assert sorted(successors[2, p_prime]) == [1, dead]
    assert successors[2, p].argmin() != successors[2, p_prime].argmin()
    assert (successors[2, [1, 3]] == dead).all()
    assert np.argwhere(np.asarray(env.model.rewards))[:, :2].tolist() == [[3, paid]] * 2


def test_the_goal_is_reachable_and_images_show_the_state():
    env = jb.envs.pixel_world(KEY)
    assert jb.analysis.optimal_value(env) == 1
    assert jb.analysis.optimal_value(jb.envs.pixel_world(KEY, horizon=9)) == 0

    emit = jax.jit(jax.vmap(env.emission.emit, in_axes=(None, None, 0, None)))
    sprite_positions = np.array([[0, 0], [0, 1], [5, 5]], np.int32)
    images, next_positions = jax.device_get(
        emit(KEY, sprite_positions, np.arange(env.num_states), 0)
    )
    white = (images[:, 1::3, 1::3] == 255).all(-1)
    floor = np.array([list(row) for row in MAZE]) != "#"
    np.testing.assert_array_equal(np.argwhere(white)[:, 1:], np.argwhere(floor))
    assert (np.isin((next_positions[0] - sprite_positions) % 6, [1, 5]).sum(-1) == 1).all()


def make_arrays(**changes):
    model = random_model(0)
    return {name: getattr(model, name) for name in ("start", "transitions", "rewards")} | changes


def test_custom_arrays_and_emission_make_an_environment():
    def emission(key, state, layer):
        return jnp.stack([state, layer])

    env = jb.envs.block_mdp(**make_arrays(), emission=emission)
    trajectories = jax.device_get(jb.rollout(KEY, env, jb.Uniform(2), episodes=20))
    states, layers = np.moveaxis(trajectories.observations[:, :-1], -1, 0)
    np.testing.assert_array_equal(layers, [[0, 1, 2]] * 20)
    np.testing.assert_allclose(
        trajectories.rewards, make_arrays()["rewards"][layers, states, trajectories.actions]
    )
    tabular = jb.rollout(KEY, jb.envs.tabular(env), jb.Uniform(2), episodes=20)
    np.testing.assert_array_equal(tabular.observations, trajectories.observations[..., 0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"start": [0.5, 0.6]}, "start must be probabilities"),
        ({"start": [1.5, -0.5]}, "start must be probabilities"),
        ({"start": [1.0]}, r"start must have shape \(2,\)"),
        ({"transitions": np.ones((2, 2, 2))}, "transitions must have shape"),
        ({"transitions": np.full((3, 2, 2, 2), np.nan)}, r"transitions\[0, 0, 0\] must be"),
        ({"rewards": np.ones((2, 2))}, r"rewards must have shape \(3, 2, 2\)"),
        ({"rewards": np.full((3, 2, 2), np.inf)}, "rewards must be finite"),
        ({"reward_chance": 0}, "reward_chance must be above 0"),
        ({"reward_chance": [1, 1, 1]}, r"reward_chance must broadcast to \(3, 2, 2\)"),
    ],
)
def test_bad_arrays_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        jb.envs.block_mdp(**make_arrays(**changes))


@pytest.mark.parametrize(
    ("make_env", "options", "message"),
    [
        (jb.envs.diamonds, {"count": 0}, "count must be at least 1"),
        (jb.envs.twins, {"paid": 2}, "paid must be from 0 to 1"),
        (jb.envs.random_block_mdp, {"concentration": 0}, "concentration must be above 0"),
        (jb.envs.pixel_world, {"layout": ["S.", "G"]}, "layout must be equally long rows"),
        (jb.envs.pixel_world, {"layout": ["..G"]}, "exactly one 'S'"),
    ],
)
def test_bad_options_are_named(make_env, options, message):
    with pytest.raises(ValueError, match=message):
        make_env(KEY, **options)
