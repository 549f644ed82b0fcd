"""Draws the README's picture: what `solve` learns on Gymnasium's slippery FrozenLake.

Run as `python -m benchmarks.frozen_lake`.
"""

from pathlib import Path

import gymnasium
import jax
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

import jaxrl_bmdp as jb
from benchmarks.common import seeds

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "frozen-lake.png"
TILE_COLORS = {"F": "aliceblue", "H": "steelblue", "S": "lightgrey", "G": "gold"}
ARROWS = "←↓→↑"


def plot_first_actions(ax, policy):
    tiles = gymnasium.make("FrozenLake8x8-v1").unwrapped.desc.astype(str)
    states = np.arange(tiles.size, dtype=np.int32)
    actions = jax.vmap(lambda state: policy.act(None, policy.init(None), state, 0)[0])(states)
    indices = [[list(TILE_COLORS).index(tile) for tile in row] for row in tiles]
    ax.imshow(indices, cmap=ListedColormap(list(TILE_COLORS.values())))
    for (row, column), action in zip(np.ndindex(tiles.shape), actions.tolist(), strict=True):
        if tiles[row, column] in "SF":
            ax.text(column, row, ARROWS[action], ha="center", va="center")
    ax.set(title="The policy, with 100 steps left", xticks=[], yticks=[])


def plot_bounds(ax, log, optimum):
    episodes, lower, upper = ([row[name] for row in log] for name in ("episodes", "lower", "upper"))
    ax.fill_between(episodes, lower, upper, alpha=0.4, label="value_bounds")
    ax.axhline(optimum, color="black", linestyle="--", linewidth=1, label="exact optimum")
    ax.set(title="Its probability of reaching the goal", xlabel="episodes", ylim=(0, 1))
    ax.legend(frameon=False, loc="lower right")


if __name__ == "__main__":
    env_key, key, _ = next(seeds(1))
    env, optimum = jb.benchmark.TASKS["frozen-lake"].sample(env_key)
    log = []
    solution = jb.solve(key, env, episodes=5000, callback=log.append)
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(1, 1.4))
    plot_first_actions(left, solution.policy)
    plot_bounds(right, log, optimum)
    figure.savefig(FIGURE, dpi=100)
