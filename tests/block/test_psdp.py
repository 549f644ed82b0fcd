import jax
import jax.numpy as jnp
import optax
import pytest
from flax import struct
from jax.tree_util import Partial

import jaxrl_bmdp as jb
from jaxrl_bmdp.representation.networks import Linear
from tests.block.environments import (
    KEYS,
    SIZES,
    make_diamonds,
    make_lock,
    make_pure_noise,
    measure_return,
    replace_transitions,
)

LINEAR_HEAD = {"head": Linear(2), "training": jb.Training(optax.adam(0.02), 300, 128)}
"""A head compiles faster than the decoder search."""


def learn_cover(env):
    return jb.musik_comp(KEYS[1], env, **SIZES).cover


def make_random_mdp(seed):
    return jb.envs.random_block_mdp(jax.random.key(seed), horizon=5, num_states=3, num_actions=3)


@pytest.mark.parametrize(
    "env", [make_lock(), make_lock(dense=True), make_diamonds(), *map(make_random_mdp, (0, 1))]
)
def test_comes_close_to_the_exact_optimum(env):
    result = jb.psdp(KEYS[3], env, learn_cover(env), **SIZES)
    assert result.status.ok
    assert result.episodes == 5 * 600
    assert measure_return(env, result) > 0.93 * jb.analysis.optimal_value(env)


def reward_action(rewarded, layer, obs, action, next_obs):
    dead = make_lock().emission.entries(next_obs)[2] > 0.5
    return (layer == 2) & ~dead | (layer == 4) & (action == rewarded)


@pytest.mark.parametrize("rewarded", [0, 1])
def test_one_cover_serves_custom_rewards(rewarded):
    env, reward = make_lock(), Partial(reward_action, jnp.int32(rewarded))
    policy = jb.psdp(KEYS[3], env, learn_cover(env), **SIZES, reward=reward).policy
    played = jb.rollout(KEYS[2], env, policy, episodes=200)
    assert (played.actions[:, 4] == rewarded).all()
    assert (jax.vmap(env.emission.entries)(played.observations[:, 3])[:, 2] < 0.5).all()


@struct.dataclass
class DelayedReward:
    """The first action earns 0.6 at once if it is 0, and 1 in the next step if it is 1."""

    discount: float
    horizon: int = struct.field(pytree_node=False, default=2)
    num_actions: int = struct.field(pytree_node=False, default=2)

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step(self, key, state, action):
        next_state = jnp.where(state == 0, 1 + action, state)
        reward = 0.6 * ((state == 0) & (action == 0)) + 1.0 * (state == 2)
        return next_state, next_state, reward


@pytest.mark.parametrize(("discount", "optimum"), [(1.0, 1.0), (0.8, 0.8), (0.5, 0.6), (0.0, 0.6)])
def test_planners_maximise_the_discounted_return(discount, optimum):
    env = DelayedReward(discount)
    cover = jb.musik_tab(KEYS[1], env, num_states=3, samples=50).cover
    planned = jb.psdp(KEYS[3], env, cover, num_states=3, samples=100, **LINEAR_HEAD)
    explored = jb.lsvi_ucb(KEYS[3], env, num_states=3, episodes=800)
    for result in (planned, explored):
        assert measure_return(env, result) == pytest.approx(optimum, abs=1e-3)


def test_a_reward_uses_the_current_value_of_a_variable_that_it_reads():
    env = DelayedReward(1.0)
    cover = jb.musik_tab(KEYS[1], env, num_states=3, samples=50).cover
    task = {}

    def compute_reward(layer, obs, action, next_obs):
        return action == task["action"]

    for task["action"] in (0, 1):
        options = {"num_states": 3, "samples": 100, "reward": compute_reward}
        policy = jb.psdp(KEYS[3], env, cover, **options, **LINEAR_HEAD).policy
        assert (jb.rollout(KEYS[2], env, policy, episodes=4).actions == task["action"]).all()


def test_pure_noise_is_not_ok():
    status = jb.psdp(KEYS[3], make_pure_noise(), learn_cover(make_pure_noise()), **SIZES).status
    assert (status.code, status.layer) == (jb.Code.STALLED, 0)


def test_a_cover_that_fails_at_a_layer_is_a_stall_there():
    blocked = replace_transitions(make_lock(), [1], jnp.eye(3)[jnp.array([2, 2, 2])])
    status = jb.psdp(KEYS[3], blocked, learn_cover(make_lock()), **SIZES).status
    assert (status.code, status.layer) == (jb.Code.STALLED, 2)


def test_bad_input_is_named():
    cover = learn_cover(make_lock())
    with pytest.raises(ValueError, match=r"cover has horizon 5, but env.horizon is 3"):
        jb.psdp(KEYS[3], jb.envs.diamonds(KEYS[0], count=1), cover, **SIZES)
    with pytest.raises(TypeError, match=r"cover .* lacks `policy`"):
        jb.psdp(KEYS[3], make_lock(), jb.musik_comp(KEYS[1], make_lock(), **SIZES), **SIZES)
    with pytest.raises(TypeError, match="reward must be a function"):
        jb.psdp(KEYS[3], make_lock(), cover, **SIZES, reward=1.0)
    with pytest.raises(ValueError, match="reward must return a scalar"):
        jb.psdp(
            KEYS[3], make_lock(), cover, **SIZES, reward=lambda layer, obs, action, next_obs: obs
        )
