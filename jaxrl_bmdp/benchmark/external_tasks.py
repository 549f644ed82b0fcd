"""Other libraries' environments, each with a model of it from which its optimum follows.

Every public function maps a key to the environment and its optimal value.
"""

import functools

import jax
import numpy as np
from jax import Array

from jaxrl_bmdp import envs
from jaxrl_bmdp._utils.extras import import_extra
from jaxrl_bmdp.benchmark.mazes import add_goal, build_maze, enumerate_door_key
from jaxrl_bmdp.core.protocols import Environment


def _compute_optimum(
    start: np.ndarray, transitions: np.ndarray, rewards: np.ndarray, horizon: int
) -> float:
    """The optimal value of `[S, A, S]` transitions and `[S, A]` rewards."""
    values = np.zeros(len(start))
    for _ in range(horizon):
        values = (rewards + transitions @ values).max(1)
    return start @ values


def make_toy_text(key: Array, name: str, horizon: int) -> tuple[Environment, float]:
    """One of Gymnasium's environments that publish their transition table."""
    gymnasium = import_extra("gymnasium", "benchmark")
    simulator = gymnasium.make(name).unwrapped
    shape = (simulator.observation_space.n, simulator.action_space.n)
    transitions, rewards = np.zeros((*shape, shape[0])), np.zeros(shape)
    for state, action in np.ndindex(shape):
        for probability, successor, reward, terminated in simulator.P[state][action]:
            transitions[state, action, successor] += probability * (not terminated)
            rewards[state, action] += probability * reward
    optimum = _compute_optimum(simulator.initial_state_distrib, transitions, rewards, horizon)
    return _adapt_gymnasium(name, horizon), optimum


@functools.cache
def _adapt_gymnasium(name: str, horizon: int) -> Environment:
    gymnasium = import_extra("gymnasium", "benchmark")
    return envs.from_gymnasium(lambda: gymnasium.make(name), horizon=horizon)


def make_door_key(key: Array, size: int, horizon: int) -> tuple[Environment, float]:
    """One layout of MiniGrid's DoorKey, fully observed, with all 7 actions."""
    gymnasium = import_extra("gymnasium", "benchmark")
    wrappers = import_extra("minigrid.wrappers", "benchmark")
    layout, name = int(jax.random.randint(key, (), 0, 99)), f"MiniGrid-DoorKey-{size}x{size}-v0"
    _, successors, is_goal = enumerate_door_key(size, layout, horizon)
    reached, distance = np.array([0]), 0
    while not is_goal[reached].any():
        if distance == horizon:
            raise ValueError(f"horizon={horizon} is too short to reach the goal of {name}")
        reached, distance = np.unique(successors[reached]), distance + 1
    env = envs.from_gymnasium(
        lambda: wrappers.ImgObsWrapper(wrappers.FullyObsWrapper(gymnasium.make(name))),
        horizon=horizon,
        reset_seed=layout,
    )
    return env, 1 - 0.9 * distance / (10 * size**2)


@functools.cache
def _adapt_four_rooms(horizon: int) -> tuple[Environment, float]:
    gymnax = import_extra("gymnax", "gymnax")
    simulator, params = gymnax.make("FourRooms-misc")
    cells, successors, is_goal = build_maze(np.asarray(simulator.env_map), simulator.goal_fixed)
    successors, rewards = add_goal(successors, is_goal)
    slip = 4 / 3 * params.fail_prob
    exact = (np.eye(len(cells))[successors], rewards)
    transitions, rewards = ((1 - slip) * t + slip * t.mean(1, keepdims=True) for t in exact)
    start = (cells == np.asarray(simulator.pos_fixed)).all(1)
    env = envs.from_gymnax(simulator, params, horizon=horizon)
    return env, _compute_optimum(start, transitions, rewards, horizon)


def make_four_rooms(key: Array, horizon: int = 30) -> tuple[Environment, float]:
    """gymnax's FourRooms, with its fixed start and goal."""
    return _adapt_four_rooms(horizon)


def make_deep_sea(key: Array, horizon: int = 50) -> tuple[Environment, float]:
    """gymnax's DeepSea, with a random action mapping. The treasure earns 1, less 0.01 for moves."""
    gymnax = import_extra("gymnax", "gymnax")
    simulator = gymnax.make("DeepSea-bsuite", size=horizon, action_mapping_key=key)
    return envs.from_gymnax(*simulator, horizon=horizon), 0.99
