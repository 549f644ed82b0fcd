"""The sweep, with a method that needs no learning, and the built-in tasks."""

import collections
import importlib
import json
import pkgutil

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import benchmarks
import jaxrl_bmdp as jb
from jaxrl_bmdp import benchmark, cli
from jaxrl_bmdp.benchmark.sweep import choose_budget

CALLS = []
CELL = benchmark.Cell("method", "task", None)


def run_oracle(key, env, budget):
    """Plays the one key of each layer from a budget of 17 on, and a wrong action before."""
    CALLS.append(budget)
    keys = env.model.action_values()[:, 0].argmax(-1)
    return jb.OpenLoop((keys + (budget < 17)) % 3), jnp.int32(budget * env.horizon)


ORACLE = benchmark.Method(run_oracle, [10, 20, 40])
LOW_BUDGET = benchmark.Method(run_oracle, [10])
LOCK = benchmark.Task(
    lambda key, horizon=3: jb.envs.comb_lock(key, horizon=horizon, good_states=1, num_actions=3),
    evaluation_episodes=20,
)


def make_run(seed=0, budget=1, value=1.0):
    return benchmark.Run(CELL, seed, budget, budget, value, 1.0, value == 1, 0.0)


@pytest.fixture
def run_command(tmp_path, capsys):
    def run_command(*arguments, method=f"{__name__}:ORACLE", exit_code=0):
        CALLS.clear()
        names = ["--algorithms", method, "--environments", f"{__name__}:LOCK"]
        options = ["--seeds", "2", "--results", str(tmp_path / "runs.jsonl")]
        assert cli.main(["sweep", *names, *options, *arguments]) == exit_code
        return "".join(capsys.readouterr())

    return run_command


@given(st.integers(1, 3000), st.sampled_from([1.0, 1.25, 2.0]))
def test_the_search_finds_the_smallest_budget_within_its_resolution(required, resolution):
    method, runs = benchmark.Method(run_oracle, [256, 1024, 4096], min_budget=1), []
    while budget := choose_budget(method, runs, resolution):
        runs.append(make_run(budget=budget, value=float(budget >= required)))
    assert required <= min(run.budget for run in runs if run.solved) <= resolution * required
    assert len({run.budget for run in runs}) == len(runs) < 20


@pytest.mark.parametrize(
    ("flag", "calls"),
    [("--no-vmap", [10, 10, 20, 14, 16, 20, 14, 16]), ("--vmap", [10, 20, 14, 16])],
)
def test_the_command_searches_and_plots(run_command, tmp_path, flag, calls):
    assert "| 60 / 60 (2) |" in run_command(flag, "--figure", str(tmp_path / "figure.png"))
    assert calls == CALLS
    assert (tmp_path / "figure.png").stat().st_size > 0


def test_a_sweep_repeats_only_a_truncated_run(run_command, tmp_path):
    table, path = run_command(), tmp_path / "runs.jsonl"
    path.write_bytes(path.read_bytes()[:-20])
    assert (run_command(), CALLS) == (table, [16])
    # As an editor may save it: with a byte-order mark, other line ends, and no final one.
    lines = path.read_text().splitlines()
    path.write_bytes("\r\n".join(lines[:-1]).encode("utf-8-sig"))
    assert (run_command(), CALLS) == (table, [16])
    assert len(benchmark.read_runs(path)) == len(lines)
    assert json.loads(lines[0]).keys() >= {"seconds", "versions", "hardware"}


def test_only_measured_runs_are_reported(run_command):
    assert "LOCK" not in run_command("--limit", "0")
    assert "| >30 / >30 (2) |" in run_command(method=f"{__name__}:LOW_BUDGET")


@pytest.mark.parametrize(
    ("method", "message"),
    [("absent", "neither one of"), ("math:absent", "cannot resolve"), ("math:pi", "be a Method")],
)
def test_an_invalid_name_is_refused(run_command, method, message):
    assert message in run_command(method=method, exit_code=2)


def test_a_file_of_other_content_is_refused_and_unchanged(run_command, tmp_path):
    (tmp_path / "runs.jsonl").write_text("notes")
    assert "line 1 of" in run_command(exit_code=2)
    assert (tmp_path / "runs.jsonl").read_text() == "notes"


def test_a_learning_curve_has_students_interval():
    runs = [make_run(0, 10, 0.2), make_run(0, 20, 1.0), make_run(1, 10, 0.4), make_run(1, 30, 1.0)]
    curve = benchmark.compute_learning_curve(runs)
    assert curve.episodes.tolist() == [10, 20, 30]
    np.testing.assert_allclose(curve.mean, [0.3, 0.7, 1.0])
    np.testing.assert_allclose(curve.upper - curve.mean, [1.2706, 3.8119, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "optimum"), [("cliff-walking", -13), ("digit-maze", 1), ("rare-reward", 0.02)]
)
def test_a_task_knows_its_optimum(name, optimum):
    assert benchmark.TASKS[name].sample(jax.random.key(0))[1] == pytest.approx(optimum)


def test_an_optimal_constant_action_is_no_baseline():
    env = LOCK.make(jax.random.key(0))
    rewards = jnp.zeros_like(env.model.rewards).at[0].set(jnp.array([0.0, 0.75, 1.0]))
    env = env.replace(model=env.model.replace(rewards=rewards), reward_chance=1 + 0 * rewards)
    assert LOCK.measure_baseline(jax.random.key(0), env, 1.0) == 0.75


def test_the_baseline_ignores_a_penalty_that_every_constant_action_incurs():
    rewards = np.array([[-1e6, 0.5, 1.0], [1.0, -1e6, 0.25], [0.25, 1.0, -1e6]])[:, None]
    env = jb.envs.block_mdp(np.ones(1), np.ones((3, 1, 3, 1)), rewards)
    assert LOCK.measure_baseline(jax.random.key(0), env, 3.0) == 1.5


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_ppo_of_gymnax_plays_each_episode_once_and_learns_to_postpone_termination():
    calls = collections.Counter()

    class Survival(gymnasium.Env):
        """Action 0 pays 1 and terminates. Action 1 pays 0.9. The observation never changes."""

        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            calls["reset"] += 1
            self.has_ended = False
            return 0, {}

        def step(self, action):
            assert not self.has_ended
            self.has_ended = action == 0
            return 0, 1 - action / 10, self.has_ended, False, {}

    env = jb.envs.from_gymnasium(Survival, horizon=4)
    calls.clear()
    policy, episodes = benchmark.METHODS["ppo"].run(jax.random.key(1), env, 640)
    jax.block_until_ready(policy.parameters)
    assert calls["reset"] == episodes == 640
    assert LOCK.measure_value(jax.random.key(2), env, policy) == pytest.approx(3.6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # From the dependencies of rejax.
def test_ppo_learns_a_short_lock_through_gymnax():
    env = LOCK.make(jax.random.key(0), horizon=2)
    policy, episodes = benchmark.METHODS["ppo"].run(jax.random.key(1), env, 4000)
    assert episodes == 3968
    assert LOCK.measure_value(jax.random.key(2), env, policy) == 1


@pytest.mark.parametrize(
    "name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
)
def test_a_benchmark_script_can_be_imported(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
