"""The status, the bounds and the exploration of `solve`, on integer observations of one shape."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxrl_bmdp as jb

HORIZON, STATES, ACTIONS = 4, 4, 3
SHAPE = (HORIZON, STATES, ACTIONS)
KEY = jax.random.key(0)


class Relabelling(struct.PyTreeNode):
    """Shows `labels[layer, state]`, plus an episode's own number below `variants`."""

    labels: jax.Array
    variants: jax.Array

    def init(self, key):
        return jax.random.randint(key, (), 0, self.variants, jnp.int32)

    def emit(self, key, memory, state, layer):
        return self.labels[layer, state] + 100 * memory, memory


def make_env(start, transitions, rewards, reward_probabilities=1.0, labels=None, variants=1):
    labels = np.tile(np.arange(STATES), (HORIZON + 1, 1)) if labels is None else labels
    emission = Relabelling(jnp.int32(labels), jnp.int32(variants))
    return jb.envs.block_mdp(
        start, transitions, rewards, reward_chance=reward_probabilities, emission=emission
    )


def make_random_env(seed, offset=0.0, scale=1.0):
    rng = np.random.default_rng(seed)
    probabilities = rng.uniform(0.2, 0.8, SHAPE)
    probabilities[0] = 1
    rewards = scale * probabilities
    rewards[0] = offset
    transitions = rng.dirichlet(np.full(STATES, 0.3), SHAPE)
    return make_env(rng.dirichlet(np.ones(STATES)), transitions, rewards, probabilities)


def make_static_arrays():
    return np.zeros((*SHAPE, STATES)) + np.eye(STATES)[:, None], np.zeros(SHAPE)


def compute_exact_value(env, solution):
    codes = solution.policy.encoder.index.find(
        jax.vmap(jb.representation.indexing.hash_array)(jnp.arange(STATES, dtype=jnp.int32))
    )
    return env.model.value(np.eye(ACTIONS)[solution.policy.actions[:, codes]])


def run_stages(env, key=KEY, **options):
    algorithm = jb.Solve(**options)
    state = algorithm.init(key, env)
    while not algorithm.is_finished(state):
        state = algorithm.step(state, env)
    return state


@pytest.mark.parametrize("seed", range(5))
def test_the_bounds_enclose_the_exact_values(seed):
    env = make_random_env(seed)
    solution = jb.solve(jax.random.key(seed), env)
    bounds, value = solution.value_bounds, compute_exact_value(env, solution)
    assert solution.status.ok
    assert bounds.lower <= value <= bounds.upper < bounds.lower + 0.5
    assert env.model.value() <= bounds.optimum
    assert env.model.value() - value <= bounds.regret + 1e-5


def test_the_offset_and_scale_of_rewards_do_not_change_when_it_stops():
    def count_episodes(*reward_units):
        solutions = [jb.solve(KEY, make_random_env(seed, *reward_units)) for seed in range(5)]
        assert all(solution.status.ok for solution in solutions)
        return np.median([solution.episodes for solution in solutions])

    expected = count_episodes()
    assert count_episodes(0, 1024) == expected
    assert count_episodes(100, 1) == pytest.approx(expected, rel=0.5)


def test_a_rare_reward_is_found():
    transitions, rewards = make_static_arrays()
    transitions[0, 0, 1], transitions[1, 0, 2] = [0, 1, 0, 0], [0.98, 0, 0, 0.02]
    rewards[1, 0, 0], rewards[-1, 3] = 0.005, 1
    env = make_env(np.eye(STATES)[0], transitions, rewards)
    assert compute_exact_value(env, jb.solve(KEY, env)) == pytest.approx(0.02)


def test_a_reward_in_one_layer_of_shared_dynamics_is_found():
    transitions, rewards = make_static_arrays()
    rewards[:, :, 0], rewards[2, 1, 2] = 0.1, 1
    env = make_env(np.full(STATES, 0.25), transitions, rewards)
    solution = jb.solve(KEY, env)
    assert solution.status.ok
    assert compute_exact_value(env, solution) == pytest.approx(env.model.value())


def test_layers_that_share_their_dynamics_share_their_data():
    env = make_random_env(0)
    transitions = jnp.broadcast_to(env.model.transitions[1], env.model.transitions.shape)
    rewards = np.broadcast_to(np.eye(STATES)[:, :1], SHAPE)
    env = make_env(env.model.start, transitions, rewards)

    def measure_regret(share_layers):
        keys = map(jax.random.key, range(6))
        states = (run_stages(env, key, episodes=400, share_layers=share_layers) for key in keys)
        return np.mean([state.assessment.regret for state in states])

    # Three layers have a reward to come, so the errors should shrink by about the root of 3.
    assert measure_regret(True) < 0.7 * measure_regret(False)


def test_a_catastrophic_action_does_not_loosen_the_tolerance():
    transitions, rewards = make_static_arrays()
    probabilities = np.ones(SHAPE)
    rewards[:, :, 2] = -10
    rewards[:2, :, :2] = probabilities[:2, :, :2] = [[[0.7, 0.3]], [[0.3, 0.7]]]
    env = make_env(np.eye(STATES)[0], transitions, rewards, probabilities)
    state = run_stages(env)
    # The optimum is 1.4, a constant action earns 1, and uniform actions lose over 12.
    assert state.status.ok
    assert state.assessment.gain == pytest.approx(0.4, abs=0.1)


def test_a_budget_is_used_while_uncertainty_remains_and_then_reported():
    solution = jb.solve(KEY, make_random_env(0), episodes=160)
    assert (solution.episodes, solution.status.code) == (160, jb.Code.UNCERTAIN)


def test_a_task_that_needs_memory_is_reported():
    transitions, rewards = make_static_arrays()
    rewards[-1, 0, 0] = rewards[-1, 1, 1] = 1
    labels = np.arange(HORIZON + 1)[:, None] + np.zeros(STATES, int)
    labels[0, 1] = 50
    status = jb.solve(KEY, make_env([0.5, 0.5, 0, 0], transitions, rewards, labels=labels)).status
    assert (status.code, status.layer) == (jb.Code.NOT_MARKOV, HORIZON - 1)
    assert "POMDP" in status.message


def test_redrawn_layouts_are_reported_early():
    env = make_env(np.eye(STATES)[0], *make_static_arrays(), variants=10**6)
    solution = jb.solve(KEY, env)
    assert solution.status.code == jb.Code.UNBOUNDED_STATES
    assert solution.episodes < 700


def test_a_users_exploration_rule_decides_what_is_tried():
    class PreferLastAction:
        def compute_priorities(self, key, visit_counts):
            return jnp.zeros_like(visit_counts).at[:, -1].set(1)

    solution = jb.solve(KEY, make_random_env(0), episodes=160, exploration=PreferLastAction())
    counts = solution.counts
    visits = np.bincount(counts.edges.keys[:, 0] % ACTIONS, counts.counts.sum(0))
    # The first stage acts uniformly, and some later episodes follow plans.
    assert visits[2] > 2 * visits[:2].sum()


def make_log(**changes):
    arrays = {"observations": np.zeros((3, 3, 2)), "actions": np.zeros((3, 2), int)}
    arrays["rewards"] = np.zeros((3, 2))
    for name, change in changes.items():
        if isinstance(change, tuple):
            arrays[name][change[:-1]] = change[-1]
        else:
            arrays[name] = change
    return jb.Trajectories(**arrays)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": (2, 1, 0, np.nan)}, "observations must be finite.*episode 2, at step 1"),
        ({"rewards": (1, 0, np.inf)}, "rewards must be finite.*episode 1, at step 0"),
        ({"actions": (2, 1, 2)}, "actions must be an integer from 0 to 1, but is 2 in episode 2"),
        ({"actions": (0, 1, -1)}, "but is -1 in episode 0"),
        ({"actions": np.full((3, 2), 0.5)}, "actions must be an integer"),
        ({"actions": [[0, 0], [0], [0, 0]]}, r"actions has shape \(1,\) in episode 1"),
        ({"observations": np.zeros((3, 2, 2))}, r"observations must start with shape \(3, 3\)"),
        ({"observations": np.full((3, 3), 2**40)}, "observations must be finite in 32 bits"),
        ({"rewards": np.zeros((3, 3))}, "rewards must have the shape of the actions"),
    ],
)
def test_invalid_logged_data_names_the_array_and_the_episode(changes, message):
    with pytest.raises(ValueError, match=message):
        jb.solve_offline(KEY, make_log(**changes), num_actions=2)
