"""Mazes that are seen as images.

The pictures of handwritten digits are the UCI optical digits of Alpaydin and Kaynak, as
scikit-learn ships them.
"""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import ArrayLike

from jaxrl_bmdp import envs
from jaxrl_bmdp._utils.extras import import_extra
from jaxrl_bmdp._utils.trees import PyTree

_DIRECTIONS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
_DIGIT_MAZE = (
    "S..#..",
    "##.#.#",
    "...#.#",
    ".###.#",
    ".....#",
    "####.G",
)


def _build_block_mdp(
    successors: np.ndarray,
    rewards: np.ndarray,
    start: np.ndarray,
    horizon: int,
    emission: envs.Emission,
    slip: float = 0.0,
) -> envs.BlockMDP:
    """The Block MDP of `[S, A]` successors and rewards, whose actions are uniform with `slip`."""
    transitions = np.eye(len(successors), dtype=np.float32)[successors]
    tables = [(1 - slip) * t + slip * t.mean(1, keepdims=True) for t in (transitions, rewards)]
    layers = [np.broadcast_to(table, (horizon, *table.shape)) for table in tables]
    return envs.block_mdp(start, *layers, emission=emission)


def build_maze(is_open: np.ndarray, goal: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`[S, 2]` the open cells, `[S, 4]` their successors, and a reward for entering `goal`."""
    cells = np.argwhere(is_open)
    arrives = (cells[:, None, None] + _DIRECTIONS[:, None] == cells).all(-1)
    successors = np.where(arrives.any(-1), arrives.argmax(-1), np.arange(len(cells))[:, None])
    return cells, successors, (cells == goal).all(1)


def add_goal(successors: np.ndarray, is_goal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Makes the goal absorbing, and returns the successors and the reward for entering it."""
    successors = np.where(is_goal[:, None], np.arange(len(is_goal))[:, None], successors)
    return successors, np.float32(is_goal[successors] & ~is_goal[:, None])


@functools.cache
def load_digits(held_out: bool = False) -> np.ndarray:
    """`[10, n, 8, 8]` pictures of each digit: 130 for learning, or 44 others."""
    data = import_extra("sklearn.datasets", "benchmark").load_digits()
    rng = np.random.default_rng(0)
    pictures = np.stack([rng.permutation(data.images[data.target == d])[:174] for d in range(10)])
    return np.float32(pictures[:, 130:] if held_out else pictures[:, :130]) / 16


class NineMazes(struct.PyTreeNode):
    """The agent's maze, beside eight copies in which other agents walk at random."""

    pictures: Array
    successors: Array
    random_starts: bool = struct.field(pytree_node=False)

    def init(self, key: Array) -> PyTree:
        return self.random_starts * jax.random.randint(key, (8,), 0, len(self.pictures))

    def emit(self, key: Array, memory: PyTree, state: Array, layer: Array) -> tuple[Array, PyTree]:
        obs = jnp.hstack(self.pictures[jnp.append(state, memory)])
        return obs, self.successors[memory, jax.random.randint(key, (8,), 0, 4)]


def make_nine_mazes(key: Array, random_starts: bool = False, horizon: int = 30) -> envs.BlockMDP:
    """Four rooms of 68 cells in 11 x 11 pixels, nine times, as in Levine et al.'s ACDF (2024)."""
    is_open = np.zeros((11, 11), bool)
    is_open[1:-1, 1:-1] = True
    is_open[5], is_open[:, 5] = False, False
    is_open[[5, 5, 2, 8], [2, 8, 5, 5]] = True
    cells, successors, is_goal = build_maze(is_open, (9, 9))
    pictures = np.tile(np.float32(is_open), (len(cells), 1, 1))
    pictures[np.arange(len(cells)), *cells.T] = 9
    emission = NineMazes(jnp.asarray(pictures), jnp.asarray(successors), random_starts)
    start = np.full(len(cells), 1 / len(cells)) if random_starts else np.eye(len(cells))[0]
    order = np.asarray(jax.random.permutation(key, 4))
    return _build_block_mdp(*add_goal(successors[:, order], is_goal), start, horizon, emission)


class DigitPairs(struct.PyTreeNode):
    """A random picture of the row's digit, beside one of the column's."""

    digits: Array
    cells: Array

    def init(self, key: Array) -> PyTree:
        return ()

    def emit(self, key: Array, memory: PyTree, state: Array, layer: Array) -> tuple[Array, PyTree]:
        choices = jax.random.randint(key, (2,), 0, self.digits.shape[1])
        return jnp.hstack(self.digits[self.cells[state], choices]), memory


def make_digit_maze(
    key: Array, slip: float = 0.0, held_out: bool = False, horizon: int = 30
) -> envs.BlockMDP:
    """A 6 x 6 maze of 21 cells, seen as two digits. `held_out` selects other pictures of them."""
    tiles = np.array([list(row) for row in _DIGIT_MAZE])
    cells, successors, is_goal = build_maze(tiles != "#", np.argwhere(tiles == "G")[0])
    emission = DigitPairs(jnp.asarray(load_digits(held_out)), jnp.asarray(cells))
    tables = add_goal(successors[:, np.asarray(jax.random.permutation(key, 4))], is_goal)
    return _build_block_mdp(*tables, np.eye(len(cells))[0], horizon, emission, slip)


class SlideShow(struct.PyTreeNode):
    """A noisy picture of the state, above two digits that count up, each from a random start."""

    pictures: Array
    digits: Array

    def init(self, key: Array) -> PyTree:
        return jax.random.randint(key, (2,), 0, 10)

    def emit(self, key: Array, memory: PyTree, state: Array, layer: Array) -> tuple[Array, PyTree]:
        noise_key, choice_key = jax.random.split(key)
        choices = jax.random.randint(choice_key, (2,), 0, self.digits.shape[1])
        slides = jnp.pad(jnp.hstack(self.digits[memory, choices]), ((0, 0), (2, 2)))
        image = jnp.vstack([self.pictures[state], slides])
        return image + 0.05 * jax.random.normal(noise_key, image.shape), (memory + 1) % 10


def _identify_state(simulator: Any) -> tuple[Any, ...]:
    return simulator.grid.encode().tobytes(), *map(int, simulator.agent_pos), simulator.agent_dir


@functools.cache
def enumerate_door_key(
    size: int, layout: int, depth: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The states of one MiniGrid DoorKey layout that `depth` actions reach.

    Returns:
        `[S, ...]` grey pictures of 4 x 4 pixels a tile, `[S, 7]` successors, and `[S]` which states
        are the goal.
    """
    gymnasium = import_extra("gymnasium", "benchmark")
    import_extra("minigrid", "benchmark")  # The import registers its ids.
    first = gymnasium.make(f"MiniGrid-DoorKey-{size}x{size}-v0").unwrapped
    first.reset(seed=layout)
    states, indices, successors, is_goal = [first], {_identify_state(first): 0}, [], [False]
    for index, state in enumerate(states):
        successors.append([index] * 7)
        if is_goal[index] or state.step_count == depth:
            continue
        for action in range(7):
            after = copy.copy(state)
            after.grid, after.carrying = copy.deepcopy((state.grid, state.carrying))
            terminated = after.step(action)[2]
            successors[index][action] = indices.setdefault(_identify_state(after), len(states))
            if successors[index][action] == len(states):
                states.append(after)
                is_goal.append(terminated)
    pictures = [state.get_frame(highlight=False, tile_size=4).mean(-1) / 85 for state in states]
    return np.array(pictures, np.float32), np.array(successors), np.array(is_goal)


def make_pixel_door_key(key: Array, slip: float = 0.0, horizon: int = 16) -> envs.BlockMDP:
    """One DoorKey-5x5 layout as 20 x 20 noisy pixels above a slide show."""
    pictures, successors, is_goal = enumerate_door_key(
        5, int(jax.random.randint(key, (), 0, 99)), horizon
    )
    emission = SlideShow(jnp.asarray(pictures), jnp.asarray(load_digits()))
    start = np.eye(len(successors))[0]
    return _build_block_mdp(*add_goal(successors, is_goal), start, horizon, emission, slip)
