"""`from_xminigrid`."""

import jax
import numpy as np
import pytest
import xminigrid
from xminigrid import wrappers

import jaxrl_bmdp as jb

KEY = jax.random.key(0)
FORWARD, TURN_RIGHT = 0, 1


def test_the_goal_is_rewarded_once_and_wrappers_apply():
    inner, params = xminigrid.make("MiniGrid-Empty-5x5")
    env = jb.envs.from_xminigrid(wrappers.DirectionObservationWrapper(inner), params, horizon=8)
    actions = np.array([FORWARD, FORWARD, TURN_RIGHT, FORWARD, FORWARD] + [TURN_RIGHT] * 3)
    trajectories = jb.take(jb.rollout(KEY, env, jb.OpenLoop(actions), episodes=1), 0)
    goal_reward = 1 - 0.9 * 5 / params.max_steps
    np.testing.assert_allclose(trajectories.rewards, [0] * 4 + [goal_reward] + [0] * 3, rtol=1e-6)
    assert trajectories.observations[:, :4].argmax(-1).tolist() == [1] * 3 + [2] * 6
    assert (trajectories.observations[5:] == trajectories.observations[5]).all()
    assert trajectories.terminated.tolist() == [False] * 4 + [True] * 4


def test_max_steps_truncates_and_does_not_terminate():
    env = jb.envs.from_xminigrid(*xminigrid.make("MiniGrid-Empty-5x5", max_steps=2), horizon=4)
    trajectories = jb.rollout(KEY, env, jb.Uniform(3), episodes=1)
    assert trajectories.lengths.tolist() == [2]
    assert not trajectories.terminated.any()


def test_reset_seed_fixes_the_layout_and_full_observations_show_it():
    inner, params = xminigrid.make("MiniGrid-DoorKey-5x5")

    def observe_starts(**options):
        env = jb.envs.from_xminigrid(inner, params, horizon=2, fully_observed=True, **options)
        return np.unique(jax.jit(jax.vmap(env.reset))(jax.random.split(KEY, 16))[0], axis=0)

    assert len(observe_starts()) > 4
    (obs,) = observe_starts(reset_seed=3)
    state = jax.jit(inner.reset)(params, jax.random.key(3)).state
    grid, row, column, direction, pocket = np.split(obs, [50, 55, 60, 64])
    np.testing.assert_array_equal(grid, state.grid.ravel())
    assert [row.argmax(), column.argmax()] == state.agent.position.tolist()
    assert direction.argmax() == state.agent.direction
    np.testing.assert_array_equal(pocket, state.agent.pocket)


def test_automatic_resets_and_other_objects_are_refused():
    inner, params = xminigrid.make("MiniGrid-Empty-5x5")
    wrapped = wrappers.DirectionObservationWrapper(wrappers.GymAutoResetWrapper(inner))
    with pytest.raises(TypeError, match="GymAutoResetWrapper discards the final observation"):
        jb.envs.from_xminigrid(wrapped, params, horizon=3)
    with pytest.raises(TypeError, match="must be an xminigrid Environment, but is a str"):
        jb.envs.from_xminigrid("MiniGrid-Empty-5x5", params, horizon=3)
