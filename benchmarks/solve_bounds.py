"""How often the `value_bounds` of `solve` hold, on random small problems with exact values.

Run as `python -m benchmarks.solve_bounds [--problems N]`. The problems have H = 4, 4 states
and 3 actions. Their transitions range from nearly deterministic to nearly uniform, and their
rewards from dense to rare.
"""

import argparse
import itertools

import jax
import numpy as np

import jaxrl_bmdp as jb
from benchmarks.common import FIRST_SEED, print_table

SHAPE = (4, 4, 3)
ROUNDING = 1e-5
MIN_SCORE = 0.9


def make_problem(seed):
    rng = np.random.default_rng(seed)
    prior = np.full(SHAPE[1], rng.choice([0.03, 0.3, 3.0]))
    probabilities = rng.uniform(0.02, rng.choice([0.1, 1.0]), SHAPE)
    is_rewarded = rng.random(SHAPE) < rng.choice([0.2, 1.0])
    rewards = probabilities * is_rewarded
    model = (rng.dirichlet(prior), rng.dirichlet(prior, SHAPE), rewards)
    return jb.envs.tabular(jb.envs.block_mdp(*model, reward_chance=probabilities))


@jax.jit
def tabulate_policy(policy):
    """`[H, S, A]` indicators of the actions of a policy for integer observations."""

    def act(layer, state):
        return policy.act(None, policy.init(None), state, layer)[0]

    return jax.nn.one_hot(jax.vmap(jax.vmap(act))(*np.indices(SHAPE[:2], np.int32)), SHAPE[2])


def measure_problem(seed):
    env = make_problem(seed)
    solution = jb.solve(jax.random.key(seed), env)
    bounds, optimum = solution.value_bounds, env.model.value()
    value = env.model.value(tabulate_policy(solution.policy))
    simple_policies = itertools.chain(np.eye(SHAPE[2]), [np.full(SHAPE[2], 1 / SHAPE[2])])
    *constants, uniform = (env.model.value(np.broadcast_to(p, SHAPE)) for p in simple_policies)
    baseline = max([uniform, *(each for each in constants if each < optimum - ROUNDING)])
    holds = bounds.lower - ROUNDING <= value <= bounds.upper + ROUNDING
    holds &= optimum - ROUNDING <= min(bounds.optimum, value + bounds.regret)
    score = (value - baseline) / (optimum - baseline) if value < optimum - ROUNDING else 1.0
    if solution.status.ok and score < MIN_SCORE:
        losses = (f"{optimum - each:.5f}" for each in (value, baseline, uniform))
        print(
            "Seed {}: the policy loses {}, the baseline {}, uniform actions {}".format(
                seed, *losses
            )
        )
    return bool(holds), bool(solution.status.ok), float(score), int(solution.episodes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    args = parser.parse_args()
    results = map(measure_problem, range(args.first_seed, args.first_seed + args.problems))
    holds, is_ok, scores, episodes = map(np.array, zip(*results, strict=True))
    row = (holds.sum(), is_ok.sum(), f"{scores[is_ok].min():.3f}", int(np.median(episodes)))
    print_table(("Bounds hold", "Ok", "Worst score if ok", "Median episodes"), [row])
