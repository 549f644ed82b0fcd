"""What `solve` does about long lags, continuous states, and more states than its tables hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxrl_bmdp as jb

KEY = jax.random.key(0)


class Recall(struct.PyTreeNode):
    """A bit is shown in one of the layers from `first` to `last`, and is asked for `lag` later."""

    first: jax.Array
    last: jax.Array
    lag: jax.Array
    scale: jax.Array
    horizon, num_actions = 36, 2

    def reset(self, key):
        low, high = jnp.array([0, self.first, self.lag]), jnp.array([1, self.last, 2 * self.lag])
        bit, cue, lag = jax.random.randint(key, (3,), low, high + 1, jnp.int32)
        return jnp.int32(0), (jnp.int32(0), bit, cue, jnp.minimum(cue + lag, self.horizon - 1))

    def step(self, key, state, action):
        layer, bit, cue, query = state
        obs = jnp.where(layer + 1 == cue, 1 + bit, 3 * (layer + 1 == query)).astype(jnp.int32)
        return obs, (layer + 1, *state[1:]), self.scale * ((layer == query) & (action == bit))


@pytest.mark.parametrize(
    ("first", "last", "lag", "scale"), [(17, 17, 18, 1), (1, 1, 34, 1e15), (1, 12, 11, 1e-9)]
)
def test_memory_is_reported_at_any_lag_and_any_scale_of_rewards(first, last, lag, scale):
    solution = jb.solve(KEY, Recall(*jnp.int32([first, last, lag]), jnp.float32(scale)))
    assert solution.status.code == jb.Code.NOT_MARKOV
    assert solution.value_bounds.optimum == np.inf


class Tree(struct.PyTreeNode):
    """Each action leads to another of `size` states, and one action in each state earns 1."""

    size: jax.Array
    vectors: jax.Array | None = None
    horizon, num_actions = 8, 2

    def observe(self, key, state):
        if self.vectors is None:
            return state
        return self.vectors[state] + 0.01 * jax.random.normal(key, self.vectors.shape[1:])

    def reset(self, key):
        return self.observe(key, jnp.int32(0)), jnp.int32(0)

    def step(self, key, state, action):
        following = (2 * state + action + 1) % self.size
        return self.observe(key, following), following, jnp.float32(action == state % 3 % 2)


@pytest.mark.slow
def test_tables_grow_in_a_plain_call_and_keep_their_counts(monkeypatch):
    algorithm, env = jb.Solve(episodes=3000), Tree(jnp.int32(511))
    sizes = jb.Solve.get_table_sizes
    monkeypatch.setattr(jb.Solve, "get_table_sizes", lambda *args: sizes(*args[:-1], 0))
    solution = jb.run(algorithm, KEY, env)
    assert solution.status.ok and solution.policy.encoder.code_count == 511
    assert (solution.counts.counts.sum(1) == solution.counts.starts.sum()).all()
    assert jb.evaluate(KEY, env, solution.policy).mean_return == env.horizon


@pytest.mark.slow
@pytest.mark.parametrize("is_exact", [True, False])
def test_full_tables_are_reported_under_jit(is_exact):
    vectors = None if is_exact else jax.random.normal(KEY, (100, 16))
    solve = jax.jit(lambda env: jb.solve(KEY, env, episodes=2000, gradients=False))
    assert solve(Tree(jnp.int32(100), vectors)).status.code == jb.Code.TOO_FEW_STATES
    assert solve(Tree(jnp.int32(20), vectors)).status.ok


class Balance(struct.PyTreeNode):
    """An unstable point mass, which earns 1 a step until it leaves [-1, 1]."""

    horizon, num_actions = 40, 2

    def reset(self, key):
        state = jax.random.uniform(key, (2,), jnp.float32, -0.3, 0.3)
        return state, state

    def step(self, key, state, action):
        state += 0.2 * jnp.array([state[1], state[0] + 2 * action - 1])
        return state, state, 1.0

    def is_terminal(self, state):
        return jnp.abs(state[0]) > 1


@pytest.mark.slow
def test_continuous_states_are_reported_with_a_policy_no_worse_than_uniform():
    solution = jb.solve(KEY, Balance(), episodes=128, gradients=False)
    value, uniform = (jb.evaluate(KEY, Balance(), p) for p in (solution.policy, jb.Uniform(2)))
    assert "continuous" in solution.status.message
    assert value.mean_return > uniform.mean_return - 3 * uniform.standard_error
