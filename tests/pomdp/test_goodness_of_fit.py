"""The goodness-of-fit test, and the scale of its tolerances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_bmdp as jb
from jaxrl_bmdp import pomdp
from jaxrl_bmdp.pomdp.goodness_of_fit import assess_model
from jaxrl_bmdp.pomdp.measurement import RewardScale
from tests.pomdp.environments import make_penalized_chain

KEY = jax.random.key(0)


@jax.jit
def assess_episodes(model, episodes, count=4000):
    """The tolerances are those of a policy that never takes action 2."""
    scale = RewardScale.create(episodes, count, episodes.actions < 2, model.num_actions)
    mask = jnp.arange(len(episodes.actions)) < count
    return assess_model(model, episodes, scale, pomdp.FitTestConfig(), mask)


def sample_episodes(model):
    return jb.rollout(KEY, model, jb.Uniform(3), episodes=4000)


def test_only_a_wrong_model_is_rejected():
    tiger = pomdp.tiger()
    episodes = sample_episodes(tiger)
    assert not assess_episodes(tiger, episodes).is_rejected

    memoryless = tiger.replace(transitions=np.full_like(tiger.transitions, 0.5))
    assert assess_episodes(memoryless, episodes).observation_evidence > 0
    assert not assess_episodes(memoryless, episodes, 10).is_rejected

    swapped = assess_episodes(tiger.replace(rewards=tiger.rewards[..., ::-1]), episodes)
    assert swapped.observation_evidence < 0 < swapped.reward_evidence


@pytest.mark.parametrize(("penalty", "offset"), [(1e3, 0), (1e9, 0), (1e3, 1e4)])
def test_an_avoided_penalty_or_an_offset_does_not_hide_a_wrong_reward(penalty, offset):
    model = make_penalized_chain(penalty)
    model = model.replace(rewards=model.rewards + offset)
    episodes = sample_episodes(model)
    assert not assess_episodes(model, episodes).is_rejected
    error = np.array([0.25, 0, 0])[:, None]
    assert assess_episodes(model.replace(rewards=model.rewards + error), episodes).is_rejected


@pytest.mark.parametrize("scale", [1, 1e9])
@pytest.mark.parametrize("cue_layer", [0, 1, 12, 28])
def test_a_forgotten_cue_is_found_at_any_lag(cue_layer, scale):
    """Every observation is a random bit, and the last action must repeat one of them."""
    rng = np.random.default_rng(0)
    bits, actions = rng.integers(2, size=(1000, 31)), rng.integers(2, size=(1000, 30))
    rewards, expected = np.zeros((1000, 30)), np.zeros((30, 2, 1))
    expected[-1] = scale / 2
    model = pomdp.make_model(
        start=[1], transitions=[[[1]]] * 2, emissions=[[0.5, 0.5]], rewards=expected, horizon=30
    )
    for cues, is_wrong in (bits[:, cue_layer], True), (rng.integers(2, size=1000), False):
        rewards[:, -1] = scale * (actions[:, -1] == cues)
        episodes = jb.Trajectories(bits, actions, rewards)
        assert assess_episodes(model, episodes, 1000).is_rejected == is_wrong
