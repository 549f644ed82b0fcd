"""`Trajectories.from_episodes`."""

import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl_bmdp as jb

EPISODE = {"observations": [4, 5, 6], "actions": [1, 2], "rewards": [0.5, 1.0]}


def test_episodes_are_padded_and_truncation_is_not_termination():
    short = {"observations": [7, 8], "actions": [3], "rewards": [2.0]}
    terminated = types.SimpleNamespace(**short, terminations=[True], truncations=[False])
    trajectories = jb.Trajectories.from_episodes(
        iter([terminated, EPISODE, short | {"truncations": [True]}])
    )
    assert trajectories.observations.tolist() == [[7, 8, 8], [4, 5, 6], [7, 8, 8]]
    assert trajectories.actions.tolist() == [[3, 0], [1, 2], [3, 0]]
    assert trajectories.rewards.tolist() == [[2, 0], [0.5, 1], [2, 0]]
    assert trajectories.terminated.tolist() == [[True, True], [False, False], [False, False]]
    assert trajectories.lengths.tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None}, "the field rewards is missing"),
        ({"rewards": [1.0]}, r"rewards must have shape \(2,\)"),
        ({"actions": [[0, 1], [1, 0]]}, r"actions must have shape \(2,\)"),
        ({"actions": ["a", "b"]}, "actions must be a sequence of real numbers"),
        ({"observations": [4, 5]}, "actions .* must include the final observation"),
        ({"observations": [4]}, "observations must have at least 2"),
        ({"observations": [[4], [5], [6, 7]]}, "observations has steps of different shapes"),
        ({"observations": np.zeros((3, 2))}, r"observations have shape \(2,\), but \(\)"),
        ({"observations": {"key": [4, 5, 6]}}, "observations is a dict .* observation_space"),
        ({"terminations": [True, False]}, "terminations is true at step 0"),
        ({"truncations": [True, False]}, "truncations is true at step 0"),
    ],
)
def test_errors_name_the_episode_and_the_field(changes, message):
    with pytest.raises(ValueError, match=f"episode 1: {message}"):
        jb.Trajectories.from_episodes([EPISODE, EPISODE | changes])


def test_an_empty_list_and_a_single_episode_are_refused():
    with pytest.raises(ValueError, match="episodes is empty"):
        jb.Trajectories.from_episodes([])
    with pytest.raises(TypeError, match="must be a list of episodes"):
        jb.Trajectories.from_episodes(EPISODE)


def test_observations_by_step_and_by_entry_are_encoded_alike():
    space = spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([spaces.Discrete(2, start=5)]))
    by_step = [{"a": 0, "b": (5,)}, {"a": 1, "b": (5,)}, {"a": 1, "b": (6,)}]
    by_entry = {"b": ([5, 5, 6],), "a": [0, 1, 1]}
    episodes = [EPISODE | {"observations": each} for each in (by_step, by_entry)]
    trajectories = jb.Trajectories.from_episodes(episodes, observation_space=space)
    assert trajectories.observations.tolist() == [[[1, 0, 1, 0], [0, 1, 1, 0], [0, 1, 0, 1]]] * 2


@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*not provided")
def test_a_minari_dataset_is_encoded_like_the_adapted_environment(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    simulator, buffers = gymnasium.make("Blackjack-v1"), []
    for seed in range(6):
        steps = [(simulator.reset(seed=seed)[0], 0, False)]
        while not steps[-1][2]:
            steps.append(simulator.step(1)[:3])
        observations, rewards, terminations = zip(*steps, strict=True)
        buffers.append(
            minari.data_collector.EpisodeBuffer(
                observations=tuple(map(list, zip(*observations, strict=True))),
                actions=[1] * (len(steps) - 1),
                rewards=list(rewards[1:]),
                terminations=list(terminations[1:]),
                truncations=[False] * (len(steps) - 1),
            )
        )
    dataset = minari.create_dataset_from_buffers("hit-v0", buffers, simulator, data_format="arrow")
    trajectories = jb.Trajectories.from_episodes(dataset)
    lengths = [len(buffer.actions) for buffer in buffers]
    assert trajectories.lengths.tolist() == lengths
    assert len(set(lengths)) > 1
    assert trajectories.terminated[:, -1].all()
    env = jb.envs.from_gymnasium(lambda: gymnasium.make("Blackjack-v1"), horizon=3)
    starts = env.simulators.reset(np.uint32([(0, seed) for seed in range(6)]))
    np.testing.assert_array_equal(trajectories.observations[:, 0], starts, strict=True)
