"""Every learner of the MusIK family and the baselines, on episodes that end."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_bmdp as jb
from tests.block.environments import KEYS, make_lock
from tests.toys import assert_same

HORIZON, FAILURE_STATE = 5, 2


class EndingLock(jb.envs.BlockMDP):
    """The lock, in which a wrong action terminates with the observation of state `alias`.

    A learner that reads that observation sees a good state. A layer of `time_limit` is truncated.
    """

    alias: jax.Array
    time_limit: jax.Array

    def is_terminal(self, state):
        return state.latent == FAILURE_STATE

    def is_truncated(self, state):
        return state.layer >= self.time_limit

    def step(self, key, state, action):
        _, state, reward = super().step(key, state, action)
        shown = jnp.where(self.is_terminal(state), self.alias, state.latent)
        return self.emission.emit(key, state.memory, shown, state.layer)[0], state, reward


def make_ending_lock(alias=0, time_limit=HORIZON, tabular=False):
    lock = jb.envs.tabular(make_lock()) if tabular else make_lock()
    fields = lock.model, lock.reward_chance, lock.emission
    return EndingLock(*fields, jnp.int32(alias), jnp.int32(time_limit))


def run_psdp(key, env, **options):
    cover = jb.musik_comp(key, env, num_states=2, samples=600).cover
    return jb.psdp(key, env, cover, **options)


def make_case(name, learn, slow=False, **options):
    learn = functools.partial(learn, KEYS[1], num_states=2, **options)
    is_tabular = name in ("musik_tab", "lsvi_ucb")
    return pytest.param(learn, is_tabular, id=name, marks=[pytest.mark.slow] * slow)


HEAD = {"head": nn.Dense(3), "decoder": nn.Dense(2), "samples": 600}
CASES = [
    make_case("musik_comp", jb.musik_comp, samples=600),
    make_case("psdp", run_psdp, slow=True, samples=600),
    make_case("musik_tab", jb.musik_tab, samples=200),
    make_case("lsvi_ucb", jb.lsvi_ucb, episodes=2000),
    make_case("briee", jb.briee, slow=True, episodes=2000),
    make_case("musik", jb.musik, slow=True, samples=600),
    make_case("homer", jb.homer, slow=True, samples=600),
    make_case("homer-psdp", jb.homer, slow=True, samples=600, search="psdp"),
    make_case("homer-trained", jb.homer, slow=True, samples=2000, proposals=False),
    make_case("briee-trained", jb.briee, slow=True, episodes=6000, proposals=False),
    make_case("musik_comp-head", jb.musik_comp, slow=True, **HEAD),
    make_case("homer-head", jb.homer, slow=True, **HEAD),
    make_case("psdp-head", run_psdp, slow=True, **HEAD),
]


@pytest.mark.parametrize(("learn", "is_tabular"), CASES)
def test_a_learner_succeeds_and_never_reads_an_ended_episode(learn, is_tabular):
    env = make_ending_lock(tabular=is_tabular)
    result = learn(env)
    assert result.status.ok, result.status.message
    if hasattr(result, "cover"):
        assert jb.analysis.cover_quality(KEYS[2], env, result.cover).alpha.min() > 0.8
    else:
        assert jb.evaluate(KEYS[2], env, result.policy).mean_return > 0.95
    # State 2 is outside `num_states`, which is no error in a terminal observation.
    assert_same(result, learn(make_ending_lock(alias=FAILURE_STATE, tabular=is_tabular)))

    truncated = learn(make_ending_lock(time_limit=2, tabular=is_tabular))
    assert truncated.status.ok, truncated.status.message
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(truncated))


@pytest.mark.slow
def test_a_reward_function_is_not_paid_after_the_end():
    def reward_step(layer, obs, action, next_obs):
        return 1.0

    env = make_ending_lock()
    policy = run_psdp(KEYS[1], env, num_states=2, samples=600, reward=reward_step).policy
    assert jb.rollout(KEYS[2], env, policy, episodes=50).is_played.all()


def test_analysis_leaves_out_ended_episodes():
    env = make_ending_lock(time_limit=3, tabular=True)
    assert jb.analysis.optimal_value(env) == pytest.approx(0.05)  # That of a wrong action.
    expected = [[0.5, 0.5, 0]] * 3 + [[0, 0, 0]] * 2
    np.testing.assert_allclose(jb.analysis.best_reach(env), expected, atol=1e-6)
    cover = jb.musik_tab(KEYS[1], env, num_states=2, samples=200).cover
    reached = jb.analysis.cover_quality(KEYS[2], env, cover).reached
    np.testing.assert_array_equal(reached > 0, np.array(expected) > 0)
    table = jb.analysis.confusion(KEYS[2], env, cover, lambda layer, obs: obs, layer=2)
    assert jb.analysis.decoder_accuracy(table) == 1
    assert not jb.analysis.confusion(KEYS[2], env, cover, lambda layer, obs: obs, layer=3).any()
