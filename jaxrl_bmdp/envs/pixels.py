"""A grid world seen as an image, with moving distractors."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp.core.validation import check_key, check_size
from jaxrl_bmdp.envs.layered import BlockMDP, block_mdp
from jaxrl_bmdp.io.tags import stored

MAZE = (
    "S...#.",
    ".##...",
    "..L.#.",
    "#.##L.",
    "..L...",
    ".#..#G",
)
_DIRECTIONS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
_TILE_COLOURS = {
    ".": (0, 0, 0),
    "S": (0, 0, 0),
    "#": (90, 90, 90),
    "L": (200, 60, 0),
    "G": (0, 170, 60),
}
_AGENT_COLOUR = np.array((255, 255, 255), np.uint8)
_SPRITE_COLOURS = np.array([(255, 80, 255), (80, 255, 255), (255, 255, 80)], np.uint8)
_TILE_SIZE = 3
_CROSS = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]], bool)


@stored("envs.pixels")
class Pixels(struct.PyTreeNode):
    """Draws the agent as a white cross, over bright squares that follow random walks.

    Attributes:
        background: `[rows, columns, 3]` the colour of each tile.
        cells: `[S, 2]` the row and column of each state.
        distractors: The number of squares.
    """

    background: Array
    cells: Array
    distractors: int = struct.field(pytree_node=False)

    def init(self, key: Array) -> Array:
        size = np.array(self.background.shape[:2], np.int32)
        return jax.random.randint(key, (self.distractors, 2), 0, size, jnp.int32)

    def emit(self, key: Array, memory: Array, state: Array, layer: Array) -> tuple[Array, Array]:
        size = np.array(self.background.shape[:2], np.int32)
        grid = np.moveaxis(np.indices(tuple(size)), 0, -1)
        tiles = self.background
        for index in range(self.distractors):
            is_occupied = (grid == memory[index]).all(-1, keepdims=True)
            tiles = jnp.where(is_occupied, _SPRITE_COLOURS[index % len(_SPRITE_COLOURS)], tiles)
        agent = (grid == self.cells[state]).all(-1)[:, None, :, None] & _CROSS[:, None, :]
        image = jnp.where(agent[..., None], _AGENT_COLOUR, tiles[:, None, :, None])
        offsets = jnp.asarray(_DIRECTIONS, jnp.int32)[
            jax.random.randint(key, (self.distractors,), 0, 4)
        ]
        return image.reshape(*size * _TILE_SIZE, 3), (memory + offsets) % size


def pixel_world(
    key: Array, *, horizon: int = 14, layout: Sequence[str] = MAZE, distractors: int = 3
) -> BlockMDP:
    """Samples a maze whose observations are uint8 images, 3 pixels a tile.

    Four actions move the agent, in directions that `key` shuffles. Walls block it. Lava and the
    goal are absorbing, and entering the goal has reward 1.

    Args:
        layout: Rows of `.` floor, `#` wall, `L` lava, `G` goal and one `S` start.
        distractors: The number of squares that move at random, independently of the actions.

    >>> env = pixel_world(jax.random.key(0))
    >>> env.num_states, env.reset(jax.random.key(1))[0].shape
    (27, (18, 18, 3))
    """
    text = "".join(layout)
    if len(set(map(len, layout))) != 1 or set(text) - set(_TILE_COLOURS) or text.count("S") != 1:
        raise ValueError("layout must be equally long rows of '.#LG', with exactly one 'S'")
    tiles = np.array([list(row) for row in layout])
    cells = np.argwhere(tiles != "#")
    tile_types = tiles[tuple(cells.T)]
    is_successor = (cells[:, None, None] + _DIRECTIONS[:, None] == cells).all(-1)
    is_stationary = ~is_successor.any(-1) | np.isin(tile_types, ["L", "G"])[:, None]
    transitions = np.where(is_stationary[..., None], np.eye(len(cells))[:, None], is_successor)
    rewards = (transitions @ (tile_types == "G")) * (tile_types != "G")[:, None]

    directions = jax.random.permutation(check_key(key), len(_DIRECTIONS))
    layers = [
        jnp.repeat(jnp.asarray(each)[None, :, directions], check_size("horizon", horizon), axis=0)
        for each in (transitions, rewards)
    ]
    emission = Pixels(
        jnp.array([[_TILE_COLOURS[tile] for tile in row] for row in layout], jnp.uint8),
        jnp.asarray(cells, jnp.int32),
        check_size("distractors", distractors, minimum=0),
    )
    return block_mdp(tile_types == "S", *layers, emission=emission)
