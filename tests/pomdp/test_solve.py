"""`pomdp.solve`. Tests share one set of shapes, because compiling costs more than running."""

import json

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from flax import struct
from matplotlib import pyplot

import jaxrl_bmdp as jb
from jaxrl_bmdp import cli, pomdp
from jaxrl_bmdp.core.status import Code
from tests.pomdp import environments
from tests.storage.examples import interrupt_after

KEY = jax.random.key(0)
SIZES = {"episodes": 1000, "num_states": 4}
TIGER = pomdp.tiger(horizon=5)


def make_delayed_cue():
    """A model with Tiger's shapes. The last action must repeat the first observation."""
    rewards = np.zeros((5, 3, 2))
    rewards[-1, :2] = np.eye(2)
    return pomdp.make_model(
        start=[0.5, 0.5],
        transitions=[np.eye(2)] * 3,
        emissions=np.full((2, 2), 0.5),
        first_emissions=np.eye(2),
        rewards=rewards,
        horizon=5,
    )


@pytest.fixture(scope="module")
def solution():
    return pomdp.solve(KEY, TIGER, **SIZES)


def test_tiger_is_solved_with_a_stationary_model(solution):
    assert solution.status.ok
    assert solution.is_stationary
    assert solution.episodes == 992
    assert solution.value_bounds.lower < 3.609 < solution.value_bounds.upper
    assert (solution.model.num_states, solution.model.num_observations) == (4, 2)
    assert pomdp.value(TIGER, solution.policy) == pytest.approx(3.609, abs=0.01)
    assert pomdp.value(solution.model, solution.policy) == pytest.approx(
        float(solution.value), abs=1e-3
    )


def test_a_cue_is_remembered_and_rewards_may_depend_on_the_step():
    env = make_delayed_cue()
    result = pomdp.solve(KEY, env, **SIZES)
    assert result.status.ok
    assert not result.is_stationary
    assert pomdp.value(env, result.policy) == pytest.approx(1)


def test_a_model_without_memory_fails_the_test_on_fresh_episodes():
    config = pomdp.SolveConfig(state_penalty=1e6)
    result = pomdp.solve(KEY, make_delayed_cue(), config=config, **SIZES)
    assert result.state_count == 1
    assert result.fit_test.reward_evidence > 0
    assert result.status.code == Code.CONTRADICTED
    assert "raise num_states" in result.status.message


def rerun_last_stage(env, last_env):
    """The solution of a run on `env` whose last stage is played on `last_env`."""
    algorithm = pomdp.Solve(**SIZES)
    state = algorithm.init(KEY, env)
    for _ in range(algorithm.num_steps(env) - 1):
        state = algorithm.step(state, env)
    return algorithm.result(algorithm.step(state, last_env), env)


def test_the_bounds_are_those_of_fresh_episodes_whatever_the_model_predicts():
    env = environments.make_penalized_chain(1)
    result = rerun_last_stage(env, env.replace(rewards=env.rewards + 0.5))
    assert result.value == pytest.approx(3.75, abs=0.2)
    assert result.value_bounds.lower < 3.75 + 2.5 < result.value_bounds.upper
    assert result.value_bounds.optimum == np.inf
    assert result.status.code in (Code.CONTRADICTED, Code.TOO_FEW_STATES)


def test_uniform_actions_replace_a_policy_that_was_measured_to_be_worse():
    env = environments.make_penalized_chain(1)
    result = rerun_last_stage(env, env.replace(rewards=-2 * env.rewards))
    uniform_value = pomdp.value(env, jb.Uniform(3))
    assert not result.status.ok
    assert pomdp.value(env, result.policy) == pytest.approx(float(uniform_value))
    assert result.value_bounds.lower < uniform_value < result.value_bounds.upper
    evaluation = jb.evaluate(KEY, env, result.policy)
    assert abs(evaluation.mean_return - uniform_value) < 4 * evaluation.standard_error


@pytest.mark.parametrize("penalty", [1e3, 1e9])
def test_an_avoidable_penalty_changes_neither_the_plan_nor_the_bounds(penalty):
    env, optimum = environments.make_penalized_chain(penalty), environments.PENALIZED_CHAIN_OPTIMUM
    result = pomdp.solve(KEY, env, **SIZES)
    assert pomdp.value(env, result.policy) == pytest.approx(optimum)
    assert optimum - 1 < result.value_bounds.lower < optimum < result.value_bounds.upper
    assert result.status.ok


def test_an_unobserved_lock_with_a_decoy_is_opened_more_often_than_by_uniform_actions():
    transitions, rewards = np.tile([0.0, 1.0], (5, 3, 2, 1)), np.zeros((5, 3, 2))
    transitions[np.arange(5), [2, 0, 1, 1, 2], 0] = [1, 0]
    rewards[0, 0], rewards[4, 2, 0] = 0.2, 1
    tables = {"transitions": transitions, "emissions": [[1, 0], [1, 0]], "rewards": rewards}
    env = pomdp.make_model(start=[1, 0], **tables, horizon=5)
    results = [pomdp.solve(jax.random.key(seed), env, **SIZES) for seed in range(3)]
    counts = np.array([(result.buffer.episodes.rewards == 1).sum() for result in results])
    assert counts.mean() > SIZES["episodes"] / 3**5
    for count, result in zip(counts, results, strict=True):
        assert count == 0 or not result.status.ok or pomdp.value(env, result.policy) == 1


def test_a_terminal_observation_is_not_confused_with_a_live_one():
    env, optimum = environments.Auction(), environments.AUCTION_OPTIMUM
    result = pomdp.solve(KEY, env, **SIZES)
    assert result.status.ok
    assert (result.state_count, result.model.num_states) == (2, 5)
    assert result.value == pytest.approx(optimum, abs=0.03)
    assert result.value_bounds.lower < optimum < result.value_bounds.upper
    assert jb.evaluate(KEY, env, result.policy, episodes=8).mean_return == optimum
    warm_state = jax.eval_shape(pomdp.Solve(**SIZES, warm_start=result).init, KEY, env)
    assert warm_state.search.selected.counts.emissions.shape == (1, 3, 8, 2)


def test_a_run_that_found_no_reward_is_not_ok():
    env = make_delayed_cue()
    result = pomdp.solve(KEY, env.replace(rewards=0 * env.rewards), **SIZES)
    assert result.status.code == Code.UNCERTAIN


@pytest.mark.parametrize(("change", "message"), [("rewards", "NaN"), ("symbols", "declared range")])
def test_bad_data_raise(change, message):
    class Faulty(struct.PyTreeNode):
        horizon, num_actions, num_observations = 5, 3, 2

        def reset(self, key):
            return jnp.int32(0), ()

        def step(self, key, state, action):
            is_reward = change == "rewards"
            return jnp.int32(0 if is_reward else 2), (), jnp.float32(np.nan if is_reward else 0)

    with pytest.raises(ValueError, match=message):
        pomdp.solve(KEY, Faulty(), **SIZES)


def test_an_interrupted_run_resumes_to_the_same_solution(solution, tmp_path):
    options = SIZES | {"checkpoint": tmp_path / "run.jb"}
    with pytest.raises(KeyboardInterrupt):
        pomdp.solve(KEY, TIGER, callback=interrupt_after(5), **options)
    log = []
    resumed = pomdp.solve(KEY, TIGER, callback=log.append, **options)
    assert log[0]["step"] == 6
    jax.tree.map(np.testing.assert_array_equal, resumed, solution)


def test_a_warm_start_keeps_the_episodes_and_the_model_in_larger_tables(solution):
    state = pomdp.Solve(640, num_states=6, warm_start=solution).init(KEY, TIGER)
    assert (state.episodes, state.buffer.count, state.buffer.capacity) == (0, 992, 1632)
    np.testing.assert_array_equal(state.buffer.symbols[:992], solution.buffer.symbols)
    earlier, current = solution.search.selected.counts, state.search.selected.counts
    assert current.start.shape == (12,)
    np.testing.assert_allclose(current.transitions[..., :8, :8], earlier.transitions, atol=1e-6)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (TIGER, {"episodes": 100}, "episodes must be at least 128"),
        (TIGER, {"num_states": 257}, "num_states is 257, but .* at most 256"),
        (TIGER, {"num_observations": 129}, "num_observations is 129"),
        (pomdp.tiger(horizon=501), {}, "env.horizon is 501"),
        (pomdp.tiger(horizon=500), {"num_states": 200}, "lower num_states"),
    ],
)
def test_sizes_past_the_limits_are_refused(env, options, message):
    with pytest.raises(ValueError, match=message):
        pomdp.solve(KEY, env, **SIZES | options)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (pomdp.tiger(horizon=6), {}, "warm_start has horizon 5, but env has 6"),
        (TIGER, {"num_states": 3}, "num_states must be at least 4"),
        (TIGER, {"num_observations": 3}, "warm_start has 2"),
    ],
)
def test_a_warm_start_of_other_sizes_is_refused(solution, env, options, message):
    with pytest.raises(ValueError, match=message):
        pomdp.solve(KEY, env, warm_start=solution, **SIZES | options)


def test_the_plot_shows_the_states_in_use(solution):
    matplotlib.use("agg")
    figure, count = jb.plot.pomdp_model(solution), int(solution.state_count)
    expected = solution.model.transitions[0, 1, :count, :count]
    np.testing.assert_array_equal(figure.axes[1].images[0].get_array(), expected)
    assert figure.axes[7].get_xlim()[0] < -90
    pyplot.close(figure)


def test_the_command_reports_the_model_and_writes_plots(capsys, tmp_path):
    line = f"pomdp-solve tiger --episodes 1000 --num-states 4 --json --plots {tmp_path}"
    assert cli.main(line.split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["value_bounds"]["lower"] < 3.609 < report["value_bounds"]["upper"]
    assert 2 <= report["learned_states"] <= 4
    assert abs(report["mean_return"] - 3.6) < 4 * report["standard_error"]
    assert {path.name for path in tmp_path.iterdir()} == {"learning-curves.png", "model.png"}
    assert cli.main(["pomdp-solve", "tiger", "--reset-seed", "0"]) == 2
    assert "tiger has no --reset-seed" in capsys.readouterr().err
