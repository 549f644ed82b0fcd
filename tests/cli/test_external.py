"""Environments of other libraries on the command line."""

import json

import gymnasium
import jax
import numpy as np
import pytest

from jaxrl_bmdp.cli import external

KEY = jax.random.key(0)


class Corridor(gymnasium.Env):
    """Action 1 moves right, and the reward is the position. Prints, as some simulators do."""

    action_space, observation_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(3)

    def __init__(self, scale=1.0, max_resets=np.inf):
        self.scale, self.remaining_resets = scale, max_resets
        print("loading the corridor")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.remaining_resets = 0, self.remaining_resets - 1
        if self.remaining_resets < 0:
            raise ValueError("too many resets")
        return 0, {}

    def step(self, action):
        self.position += action
        return self.position, self.scale * self.position, False, False, {}


@pytest.fixture(autouse=True)
def register_corridor(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Corridor-v0", Corridor)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)


def test_solve_finds_the_optimum_of_a_gymnasium_id(run_cli):
    line = "solve gymnasium:Corridor-v0 --horizon 2 --env-args scale=2.0 --json"
    status, out, _ = run_cli(line)
    report = json.loads(out)
    assert (status, report["num_actions"]) == (0, 2)
    assert report["mean_return"] == pytest.approx(6)
    assert report["num_states"] is report["optimal_value"] is None


def test_an_error_during_the_run_gets_one_line(run_cli):
    line = "musik-tab gymnasium:Corridor-v0 --horizon 2 --num-states 3 --samples 4"
    status, out, err = run_cli(f"{line} --env-args max_resets=49")
    assert (status, out) == (2, "")
    assert err.replace("loading the corridor\n", "") == "jaxrl-bmdp: error: too many resets\n"


@pytest.mark.parametrize(
    ("make_env", "env_id", "size"),
    [
        (external.make_gymnasium, "MiniGrid-DoorKey-5x5-v0", 4 + 5 * 5 * 3),
        (external.make_xminigrid, "MiniGrid-DoorKey-5x5", 5 * 5 * 2 + 5 + 5 + 4 + 2),
    ],
)
def test_minigrid_ids_can_be_fully_observed(make_env, env_id, size):
    env = make_env(env_id, horizon=3, reset_seed=0, fully_observed=True)
    assert jax.eval_shape(env.reset, KEY)[0].shape == (size,)


def test_gymnax_arguments_go_to_the_constructor_or_the_params():
    env_args = ["size=3", "deterministic=False"]
    env = external.make_gymnax("DeepSea-bsuite", horizon=3, env_args=env_args)
    assert (env.env.size, bool(env.params.deterministic)) == (3, False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("solve gymnasium:FrozenLake-v1", "gymnasium:FrozenLake-v1 requires --horizon"),
        ("musik gymnasium:FrozenLake-v1 --horizon 2", "requires --num-states"),
        ("solve gymnasium:FrozenLak-v1 --horizon 2", "Did you mean: `FrozenLake`"),
        ("solve gymnasium:Pendulum-v1 --horizon 2", "must have Discrete actions"),
        ("solve gymnasium:FrozenLake-v1 --horizon 2 --noise 1", "has no --noise"),
        ("solve gymnasium:FrozenLake-v1 --horizon 2 --tabular", "has no tabular form"),
        ("solve gymnasium:FrozenLake-v1 --horizon 2 --fully-observed", "needs a MiniGrid"),
        ("solve gymnasium:FrozenLake-v1 --horizon 2 --env-args 8x8", "NAME=VALUE"),
        ("solve gymnasium:FrozenLake-v1 --horizon 2 --env-args map_name=9x9", "9x9"),
        ("solve gymnasium:FrozenLake-v1 --horizon 2 --env-args size=9", "argument 'size'"),
        ("solve xminigrid:DoorKey --horizon 2", "Unregistered environment"),
        ("solve gym:FrozenLake-v1 --horizon 2", "invalid choice: 'gym:FrozenLake-v1'"),
        ("solve twins --reset-seed 0", "twins has no --reset-seed"),
    ],
)
def test_bad_input_gets_one_line(run_cli, line, message):
    status, out, err = run_cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
