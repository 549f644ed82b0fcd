import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxrl_bmdp as jb
from jaxrl_bmdp.core import rollout
from jaxrl_bmdp.core.policies import RollIn
from tests.toys import Walk, assert_same

KEY = jax.random.key(0)
PLAN = jb.OpenLoop(np.array([2, 0, 1, 1], np.int32))


class Counter(struct.PyTreeNode):
    """Plays the number of times that it has acted."""

    def init(self, key):
        return jnp.zeros((), jnp.int32)

    def act(self, key, memory, obs, layer):
        return memory, memory + 1


def test_rollout_aligns_observations_actions_and_rewards():
    trajectories = jb.rollout(KEY, Walk(pay=0.5), PLAN, episodes=2)
    assert trajectories.observations.tolist() == [[0, 2, 2, 3, 4]] * 2
    assert trajectories.actions.tolist() == [[2, 0, 1, 1]] * 2
    assert trajectories.rewards.tolist() == [[1, 0, 0.5, 0.5]] * 2


def test_the_key_alone_decides_the_episodes():
    def play(key):
        return jb.rollout(key, Walk(noise=1.0), jb.Uniform(3), episodes=10_000)

    trajectories = play(KEY)
    assert_same(trajectories, play(jax.random.PRNGKey(0)))
    assert not np.array_equal(trajectories.actions, play(jax.random.key(1)).actions)
    noise = np.asarray(trajectories.rewards) - np.asarray(trajectories.actions)
    columns = np.concatenate([noise, trajectories.actions], axis=1)
    np.testing.assert_allclose(np.corrcoef(columns.T), np.eye(8), atol=0.04)
    np.testing.assert_allclose(
        np.bincount(np.ravel(trajectories.actions)) / 40_000, 1 / 3, atol=0.01
    )


def test_advancing_in_two_parts_gives_the_episodes_of_one_rollout():
    env, policy = Walk(noise=1.0), jb.Uniform(3)

    @jax.jit
    def advance_twice(pause):
        episodes, memory = rollout.advance_episodes(
            env, policy, rollout.start_episodes(KEY, env, 600), until=pause
        )
        return episodes.obs, rollout.advance_episodes(
            env, policy, episodes, until=4, memory=memory
        )[0]

    whole = jb.rollout(KEY, env, policy, episodes=600)
    for pause in (0, 3, 4):
        paused, last = advance_twice(pause)
        np.testing.assert_array_equal(paused, np.asarray(whole.observations)[:, pause])
        np.testing.assert_allclose(last.total, np.sum(whole.rewards, axis=1), atol=1e-5)


@pytest.mark.parametrize(
    ("at", "expected"), [(0, [0, 1, 2, 3]), (2, [2, 0, 0, 1]), (4, [2, 0, 1, 1])]
)
def test_switch_starts_the_second_policy_with_fresh_memory(at, expected):
    trajectories = jb.rollout(
        KEY, Walk(num_actions=4), jb.switch(PLAN, Counter(), at=at), episodes=1
    )
    assert trajectories.actions.tolist() == [expected]


def test_switches_nest_and_take_plain_classes():
    class Always:
        action = 2

        def init(self, key):
            return ()

        def act(self, key, memory, obs, layer):
            return self.action, memory

    policy = jb.switch(Counter(), jb.switch(Always(), Counter(), at=3), at=2)
    assert jb.rollout(KEY, Walk(), policy, episodes=1).actions.tolist() == [[0, 1, 2, 0]]


def test_roll_in_draws_one_cover_policy_for_each_whole_episode():
    class Constants(struct.PyTreeNode):
        horizon, num_states = 4, 3

        def policy(self, layer, index):
            return jb.OpenLoop(jnp.full(4, index))

    actions = np.asarray(jb.rollout(KEY, Walk(), RollIn(Constants(), 3.0), episodes=600).actions)
    assert (actions == actions[:, :1]).all()
    np.testing.assert_allclose(np.bincount(actions[:, 0]) / 600, 1 / 3, atol=0.06)


@pytest.mark.parametrize("episodes", [3000, 1031])
def test_evaluate_gives_the_mean_and_its_standard_error(episodes):
    evaluation = jb.evaluate(KEY, Walk(noise=1.5), PLAN, episodes=episodes)
    error = 3 / episodes**0.5
    assert float(evaluation.mean_return) == pytest.approx(4, abs=4 * error)
    assert float(evaluation.standard_error) == pytest.approx(error, rel=0.07)


def test_evaluate_is_finite_for_one_episode_and_refuses_nan():
    evaluation = jb.evaluate(KEY, Walk(), PLAN, episodes=1)
    assert (evaluation.mean_return, evaluation.standard_error) == (4, 0)
    with pytest.raises(ValueError, match=r"layer 0: .*NaN"):
        jb.evaluate(KEY, Walk(pay=np.nan), PLAN, episodes=1)


def test_evaluate_maps_over_environments():
    values = jax.vmap(lambda pay: jb.evaluate(KEY, Walk(pay=pay), PLAN, episodes=2).mean_return)
    assert values(np.array([1.0, -2.0], np.float32)).tolist() == [4, -8]


@pytest.mark.parametrize(("discount", "expected"), [(0.0, 2), (0.5, 2.375), (1.0, 4)])
def test_evaluate_discounts_and_rollout_does_not(discount, expected):
    env = Walk(discount=discount)
    assert float(jb.evaluate(KEY, env, PLAN, episodes=1).mean_return) == pytest.approx(expected)
    assert jb.rollout(KEY, env, PLAN, episodes=2).rewards.tolist() == [[2, 0, 1, 1]] * 2


@pytest.mark.parametrize("discount", [-0.1, 1.5, np.nan])
def test_a_discount_outside_the_unit_interval_is_refused(discount):
    with pytest.raises(ValueError, match=r"env\.discount must be from 0 to 1"):
        jb.evaluate(KEY, Walk(discount=discount), PLAN)


@pytest.mark.parametrize("action", [-1, 3])
def test_an_action_out_of_range_raises_and_is_nan_under_vmap(action):
    policy = jb.OpenLoop(np.array([2, 0, action, 1], np.int32))
    for play in (jb.evaluate, jb.rollout):
        with pytest.raises(ValueError, match="layer 2: policy returned an action outside"):
            play(KEY, Walk(), policy, episodes=2)
    policies = jb.OpenLoop(np.stack([PLAN.actions, policy.actions]))
    values = jax.vmap(lambda policy: jb.evaluate(KEY, Walk(), policy, episodes=2))(policies)
    np.testing.assert_array_equal(values.mean_return, [4, np.nan])


def test_a_policy_with_more_actions_or_array_actions_is_refused():
    with pytest.raises(ValueError, match=r"policy has 4 actions, but env\.num_actions is 3"):
        jax.jit(lambda key: jb.evaluate(key, Walk(), jb.Uniform(4)))(KEY)
    with pytest.raises(ValueError, match=r"scalar action, but its shape is \(4,\)"):
        jb.evaluate(KEY, Walk(), jb.OpenLoop(np.zeros((4, 4), np.int32)))


def test_evaluate_is_exact_for_equal_returns():
    assert jb.evaluate(KEY, Walk(pay=0.75), PLAN).mean_return.item() == 3
