"""Writes Smith and Simmons's RockSample problem as a `.pomdp` file.

A rover on a square grid knows its position, but not which rocks are good. Sampling a good rock
gives 10 and makes it bad, sampling a bad one gives -10, and leaving to the east gives 10. Checking
a rock from a distance d is correct with probability (1 + 2^(-d / 20)) / 2. Any other move off the
grid, or sampling where there is no rock, gives -100 and ends the problem.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.sparse

from jaxrl_bmdp import pomdp

ROCKS_7_8 = ((2, 0), (0, 1), (3, 1), (6, 3), (2, 4), (3, 4), (5, 5), (1, 6))
"""The rock positions of the published RockSample(7, 8)."""

_MOVES = {"north": (0, 1), "east": (1, 0), "south": (0, -1), "west": (-1, 0)}
_HALF_EFFICIENCY_DISTANCE = 20


def make_rocksample(size: int = 7, rocks: Sequence[tuple[int, int]] = ROCKS_7_8) -> pomdp.Model:
    """The model whose states are (x, y, a bit for each good rock), then one terminal state."""
    shape = size, size, 2 ** len(rocks)
    x, y, good_rocks = np.indices(shape).reshape(3, -1)
    terminal = len(x)
    names = [*_MOVES, "sample", *(f"check-{rock}" for rock in range(len(rocks)))]
    sample = names.index("sample")
    next_states = np.tile(np.arange(terminal + 1), (len(names), 1))
    rewards, good_probability = np.zeros(next_states.shape), np.ones(next_states.shape)

    for action, (step_x, step_y) in enumerate(_MOVES.values()):
        next_x, next_y = x + step_x, y + step_y
        is_inside = (np.minimum(next_x, next_y) >= 0) & (np.maximum(next_x, next_y) < size)
        moved = np.ravel_multi_index((next_x, next_y, good_rocks), shape, mode="clip")
        next_states[action, :-1] = np.where(is_inside, moved, terminal)
        rewards[action, :-1] = np.where(is_inside, 0, np.where(next_x == size, 10, -100))
    next_states[sample, :-1], rewards[sample, :-1] = terminal, -100
    for rock, (rock_x, rock_y) in enumerate(rocks):
        is_good, distance = good_rocks >> rock & 1, np.hypot(x - rock_x, y - rock_y)
        at_rock = np.flatnonzero(distance == 0)
        next_states[sample, at_rock] = at_rock - (is_good[at_rock] << rock)
        rewards[sample, at_rock] = np.where(is_good[at_rock], 10, -10)
        accuracy = (1 + 2 ** (-distance / _HALF_EFFICIENCY_DISTANCE)) / 2
        good_probability[sample + 1 + rock, :-1] = np.where(is_good, accuracy, 1 - accuracy)

    index = (*np.indices(next_states.shape).reshape(2, -1), next_states.ravel())
    return pomdp.make_model(
        start=np.append((x == 0) & (y == size // 2), 0) / shape[-1],
        transitions=scipy.sparse.coo_array((np.ones(next_states.size), index)),
        emissions=np.stack([good_probability, 1 - good_probability], axis=-1),
        rewards=rewards,
        discount=0.95,
    ).replace(action_names=tuple(names), observation_names=("good", "bad"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the file to write RockSample(7, 8) to")
    pomdp.write(parser.parse_args().path, make_rocksample())


if __name__ == "__main__":
    main()
