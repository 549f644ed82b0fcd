"""Attainable values on `beacons`: an upper bound, and the best simple policies.

Observations are integrated on a fine grid, and states by Gauss-Hermite quadrature.
"""

import itertools

import jax
import numpy as np

import jaxrl_bmdp as jb
from benchmarks.common import print_table
from jaxrl_bmdp import pomdp

_NODES, _GRID, _RESOLUTION = 9, 45, 40


def compute_kernels(env: pomdp.LowRank) -> np.ndarray:
    """`[O, d, d]` a grid cell's probability given a factor, times each responsibility."""
    model, line = env.discretised(_NODES), np.linspace(-5.5, 5.5, _GRID)
    likelihoods = np.exp(model.basis.log_densities(np.array(list(itertools.product(line, line)))))
    weights = np.reshape(model.start, (3, -1)) / np.asarray(env.start)[:, None]
    responsibilities = np.reshape(env.factors.cells(model.basis.means), (3, -1, 3))
    likelihoods = np.reshape(likelihoods / likelihoods.sum(0), (-1, *weights.shape)).astype(float)
    return np.einsum("oqn,qn,qnr->oqr", likelihoods, weights, responsibilities)


def _interpolate(table: np.ndarray, beliefs: np.ndarray) -> np.ndarray:
    """Linear interpolation on triangles, which overestimates a convex function."""
    scaled = beliefs[..., :2] * _RESOLUTION * (1 - 1e-9)
    (i, j), (x, y) = np.moveaxis(scaled.astype(int), -1, 0), np.moveaxis(scaled % 1, -1, 0)
    is_upper_triangle = x + y > 1
    corner = np.abs(1 - x - y) * table[i + is_upper_triangle, j + is_upper_triangle]
    return corner + np.minimum(x, 1 - y) * table[i + 1, j] + np.minimum(y, 1 - x) * table[i, j + 1]


def compute_upper_bound(env: pomdp.LowRank) -> float:
    """Bounds the optimum by value iteration on a grid of beliefs over the three factors."""
    moves, payoffs = np.asarray(env.moves, float), np.asarray(env.payoffs, float)
    table = np.zeros((_RESOLUTION + 1, _RESOLUTION + 1))
    i, j = np.nonzero(np.indices(table.shape).sum(0) <= _RESOLUTION)
    priors = np.stack([i, j, _RESOLUTION - i - j], axis=1) / _RESOLUTION
    joint = np.einsum("bq,oqr->bor", priors, compute_kernels(env))
    probabilities = joint.sum(-1)
    beliefs = joint / probabilities[..., None]
    for layer in reversed(range(env.horizon)):
        returns = [
            beliefs @ rewards + _interpolate(table, beliefs @ transitions)
            for rewards, transitions in zip(payoffs[layer], moves[layer], strict=True)
        ]
        table[i, j] = (probabilities * np.max(returns, axis=0)).sum(-1)
    return float(_interpolate(table, np.asarray(env.start, float)))


def find_best_memoryless_value(
    env: pomdp.LowRank, kernel: np.ndarray, restart_count: int = 30
) -> float:
    """The best that coordinate ascent finds among maps from the step and the cell to an action."""
    moves, payoffs = np.asarray(env.moves, float), np.asarray(env.payoffs, float)
    rng, best = np.random.default_rng(0), -np.inf
    for _ in range(restart_count):
        actions = (kernel.sum(1) @ rng.normal(size=(env.horizon, 3, env.num_actions))).argmax(-1)
        for _ in range(15):
            priors, next_values = [np.asarray(env.start, float)], np.zeros(3)
            for transitions, layer_actions in zip(moves[:-1], actions, strict=False):
                priors.append(
                    np.einsum("or,ort->t", priors[-1] @ kernel, transitions[layer_actions])
                )
            for layer in reversed(range(env.horizon)):
                returns = payoffs[layer] + moves[layer] @ next_values
                actions[layer] = (priors[layer] @ kernel @ returns.T).argmax(-1)
                next_values = np.einsum("oqr,or->q", kernel, returns[actions[layer]])
        best = max(best, float(priors[0] @ next_values))
    return best


def main() -> None:
    env = pomdp.beacons()
    kernel, key = compute_kernels(env), jax.random.key(0)
    planned = jb.evaluate(key, env, pomdp.plan(env).policy, episodes=200_000)
    values = {
        "Upper bound": compute_upper_bound(env),
        "`plan`, on 200,000 episodes": float(planned.mean_return),
        "Best memoryless policy found": find_best_memoryless_value(env, kernel),
        "Best open-loop policy found": find_best_memoryless_value(
            env, kernel.sum(0, keepdims=True)
        ),
    }
    print_table(("Policy", "Value"), ((name, f"{value:.3f}") for name, value in values.items()))


if __name__ == "__main__":
    main()
