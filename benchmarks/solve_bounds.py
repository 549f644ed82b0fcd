"""How often the `value_bounds` and the status of `solve` hold, on problems with exact values.

Run as `python -m benchmarks.solve_bounds [--problems N] [--episodes N]`. Each random problem has
6 states, 3 actions and H = 8. Its transitions range from nearly deterministic to nearly uniform,
and its rewards from dense to rare. Independently, it may have each of four features: termination,
observations that show a wrong state, rewards that change by layer, and large avoidable penalties.

A score is 1 for the optimum, and 0 for the best of the uniform and the suboptimal constant
policies. Those are not charged their penalties, unless no policy can avoid them. With wrong
observations, the optimum is that of a policy that is also told the previous state, so it may be out
of reach.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

import jaxrl_bmdp as jb
from benchmarks.common import FIRST_SEED, print_table

HORIZON, STATES, ACTIONS = 8, 6, 3
ROUNDING = 1e-4


class Problem(struct.PyTreeNode):
    """The state is (layer, index, whether the episode has terminated)."""

    start: jax.Array  # [S]
    transitions: jax.Array  # [S, A, S]
    terminations: jax.Array  # [S, A] the probability that a step terminates the episode
    successes: jax.Array  # [H, S, A] the probability of a reward of 1
    penalties: jax.Array  # [S, A]
    readings: jax.Array  # [S, S] the probability of each observation
    horizon, num_actions = HORIZON, ACTIONS

    def observe(self, uniform, index):
        return sample_index(uniform, self.readings[index])

    def reset(self, key):
        uniforms = jax.random.uniform(key, (2,))
        index = sample_index(uniforms[0], self.start)
        return self.observe(uniforms[1], index), (jnp.int32(0), index, jnp.bool(False))

    def step(self, key, state, action):
        (layer, index, _), uniforms = state, jax.random.uniform(key, (4,))
        reward = (uniforms[0] < self.successes[layer, index, action]) - self.penalties[
            index, action
        ]
        terminates = uniforms[1] < self.terminations[index, action]
        index = sample_index(uniforms[2], self.transitions[index, action])
        return self.observe(uniforms[3], index), (layer + 1, index, terminates), reward

    def is_terminal(self, state):
        return state[2]


def sample_index(uniform, probabilities):
    return (jnp.cumsum(probabilities[:-1]) <= uniform).sum(dtype=jnp.int32)


def make_problem(seed):
    """The problem, and the names of its features."""
    rng, shape = np.random.default_rng(seed), (STATES, ACTIONS)
    names = np.array(["termination", "misreading", "layers", "penalties"])
    terminates, misreads, changes, penalizes = features = rng.random(4) < 0.5
    prior = np.full(STATES, rng.choice([0.03, 0.3, 3.0]))
    successes = rng.uniform(0.02, rng.choice([0.2, 1.0]), shape)
    successes = successes * (rng.random(shape) < rng.choice([0.3, 1.0]))
    is_changed = changes * (np.arange(HORIZON) >= rng.integers(1, HORIZON))[:, None, None]
    successes = successes + is_changed * rng.choice([0.2, 1.0]) * (
        np.roll(successes, 1, 1) - successes
    )
    is_penalized = rng.integers(2 * ACTIONS, size=(STATES, 1)) == np.arange(ACTIONS)
    error = misreads * rng.choice([0.01, 0.05, 0.2])
    tables = (
        rng.dirichlet(prior),
        rng.dirichlet(prior, shape),
        terminates * rng.choice([0, 0, 0.3, 1], shape),
        successes,
        penalizes * is_penalized * 10.0 ** rng.integers(2, 7),
        (1 - error) * np.eye(STATES) + error / STATES,
    )
    return Problem(*map(np.float32, tables)), names[features].tolist()


def compute_value(problem, choices=None, has_penalties=True):
    """The value of `[H, S, A]` action probabilities given the observation, or the optimum."""
    problem, values = jax.tree.map(np.float64, problem), np.zeros((STATES, ACTIONS))

    def compute_expectation(priors, values, layer):
        by_observation = np.einsum("...s,so,sa->...oa", priors, problem.readings, values)
        if choices is None:
            return by_observation.max(-1).sum(-1)
        return (by_observation * choices[layer % HORIZON]).sum((-1, -2))

    for layer in reversed(range(HORIZON)):
        rewards = problem.successes[layer] - problem.penalties
        later = compute_expectation(problem.transitions, values, layer + 1)
        values = (rewards if has_penalties else rewards.clip(0)) + (
            1 - problem.terminations
        ) * later
    return compute_expectation(problem.start, values, 0)


@jax.jit
def tabulate_policy(policy):
    """`[H, S, A]` the action probabilities of a policy for integer observations."""

    def act(layer, obs):
        return policy.act(None, policy.init(None), obs, layer)[0]

    actions = jax.vmap(jax.vmap(act))(*np.indices((HORIZON, STATES), np.int32))
    return jnp.where(actions[..., None] < 0, 1 / ACTIONS, jax.nn.one_hot(actions, ACTIONS))


def measure_problem(seed, episodes=None):
    problem, features = make_problem(seed)
    solution = jb.solve(jax.random.key(seed), jax.device_put(problem), episodes=episodes)
    bounds, optimum = solution.value_bounds, compute_value(problem)
    value = compute_value(problem, np.float64(tabulate_policy(solution.policy)))
    simple_policies = (*np.eye(ACTIONS), np.full(ACTIONS, 1 / ACTIONS))
    for has_penalties in (False, True):
        choices = (np.broadcast_to(each, (HORIZON, STATES, ACTIONS)) for each in simple_policies)
        values = [compute_value(problem, each, has_penalties) for each in choices]
        if values[-1] < optimum:
            break
    baseline = max((each for each in values if each < optimum - ROUNDING), default=optimum)
    return {
        "seed": seed,
        "features": features,
        "value_holds": bool(bounds.lower - ROUNDING <= value <= bounds.upper + ROUNDING),
        "optimum_holds": bool(optimum - ROUNDING <= bounds.optimum),
        "status": jb.Code(int(solution.status.code)).name,
        "score": float(1 - (optimum - value) / max(optimum - baseline, ROUNDING)),
        "episodes": int(solution.episodes),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--episodes", type=int, help="the budget of each run")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    args = parser.parse_args()
    runs = []
    for seed in range(args.first_seed, args.first_seed + args.problems):
        runs.append(measure_problem(seed, args.episodes))
        print(runs[-1], flush=True)
    columns = {
        name: np.array([run[name] for run in runs]) for name in runs[0] if name != "features"
    }
    is_ok, is_solved = columns["status"] == "OK", columns["score"] >= 0.98
    summary = {
        "Value within bounds": columns["value_holds"].sum(),
        "Optimum within bound": columns["optimum_holds"].sum(),
        "Ok": is_ok.sum(),
        "Worst score if ok": f"{columns['score'][is_ok].min():.3f}",
        "Ok among scores of 0.98": f"{is_ok[is_solved].sum()} of {is_solved.sum()}",
        "Median episodes": int(np.median(columns["episodes"])),
    }
    print_table(summary, [summary.values()])
