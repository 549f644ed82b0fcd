"""`solve` with episodes that end, penalties and wrong observations, on problems of one shape."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_bmdp as jb
from benchmarks.solve_bounds import (
    ACTIONS,
    HORIZON,
    STATES,
    Problem,
    compute_value,
    make_problem,
    measure_problem,
    tabulate_policy,
)

KEY = jax.random.key(0)
PAIRS = (STATES, ACTIONS)


def make_task(kind=Problem, **changes):
    """By default, the state stays 0 and nothing is earned."""
    tables = {
        "start": np.eye(STATES)[0],
        "transitions": np.eye(STATES)[:, None] + np.zeros((*PAIRS, STATES)),
        "terminations": np.zeros(PAIRS),
        "successes": np.zeros((HORIZON, *PAIRS)),
        "penalties": np.zeros(PAIRS),
        "readings": np.eye(STATES),
    }
    changed = {name: np.broadcast_to(table, tables[name].shape) for name, table in changes.items()}
    return kind(**{name: jnp.float32(table) for name, table in (tables | changed).items()})


def make_sale(kind=Problem):
    """Action 0 raises the price level. The others sell, and terminate with the same observation."""
    transitions = np.eye(STATES)[:, None] + np.zeros((*PAIRS, STATES))
    transitions[:, 0] = np.roll(np.eye(STATES), 1, axis=1)
    prices = np.outer([1, 0, 0, 3, 0, 2], [0, 1, 0.5])
    return make_task(kind, transitions=transitions, terminations=[0, 1, 1], penalties=-prices)


def compute_policy_value(task, policy):
    return compute_value(task, np.float64(tabulate_policy(policy)))


def test_a_terminal_observation_is_not_taken_for_the_live_state_that_it_equals():
    solution = jb.solve(KEY, make_sale(), episodes=1000)
    bounds = solution.value_bounds
    assert solution.status.ok and bounds.is_measured
    assert compute_policy_value(make_sale(), solution.policy) == 3
    assert 2.8 < bounds.lower <= 3 <= bounds.upper <= bounds.optimum < 3.2
    assert solution.model.value() == pytest.approx(3)
    # Every episode of the first stage has a first step, and none has a step after its last.
    steps, starts = solution.counts.counts, solution.counts.starts.sum()
    terminal_steps = steps[:, solution.cover.model.is_terminal].sum(1)
    np.testing.assert_array_equal(steps.sum(1), starts - np.cumsum(terminal_steps) + terminal_steps)


def test_planning_for_a_new_reward_applies_termination_and_the_discount():
    class Discounted(Problem):
        discount = 0.5

    def get_price(layer, obs, action, next_obs):
        return -task.penalties[obs, action]

    task = make_sale(Discounted)
    solution = jb.solve(KEY, task, episodes=1000)
    for policy in (solution.policy, solution.plan(get_price)):
        assert compute_policy_value(task, policy) == 1  # Waiting for 3 is worth 3 / 8.


@pytest.mark.slow
def test_a_truncation_ends_the_return_but_is_no_terminal_step():
    class Limited(Problem):
        def is_truncated(self, state):
            return state[0] == 3

    solution = jb.solve(KEY, make_sale(Limited), episodes=1000)
    model = solution.cover.model
    assert solution.status.ok
    assert compute_policy_value(make_sale(), solution.policy) == 1  # The price 3 comes too late.
    assert (model.pairs[model.is_terminal] % ACTIONS > 0).all()


def test_the_size_of_an_avoidable_penalty_does_not_matter():
    problem = make_problem(45)[0]
    is_penalized = np.eye(ACTIONS)[np.arange(STATES) % ACTIONS]
    tasks = [problem.replace(penalties=np.float32(size * is_penalized)) for size in (1e2, 1e6)]
    first, second = (jb.solve(KEY, jax.device_put(task)) for task in tasks)
    assert first.status.ok and second.status.ok
    assert int(first.episodes) == pytest.approx(int(second.episodes), rel=0.02)
    for solution in (first, second):
        assert compute_policy_value(tasks[1], solution.policy) > 0.99 * compute_value(tasks[1])


@pytest.mark.parametrize("gap", [0.02, 0.04, 0.2])
@pytest.mark.parametrize("episodes", [400, 4000])
def test_the_bound_on_the_optimum_allows_for_rewards_that_differ_by_layer(gap, episodes):
    signs = np.where(np.arange(HORIZON) % 2, 1, -1)[:, None, None]
    task = make_task(successes=(0.5 + gap * signs * np.array([1, -1, 0])) * [1, 1, 0])
    solution = jb.solve(KEY, task, episodes=episodes)
    assert compute_value(task) <= solution.value_bounds.optimum < np.inf
    if solution.status.ok:
        assert compute_policy_value(task, solution.policy) > HORIZON * (0.5 + 0.8 * gap)


@pytest.mark.parametrize("seed", [*range(8), 3009, 3053])  # The last two rarely incur a penalty.
def test_the_bounds_and_the_status_hold_on_random_problems(seed):
    run = measure_problem(seed, 6000)
    assert run["value_holds"]
    assert run["status"] != "OK" or run["score"] > 0.8


@pytest.mark.parametrize(
    ("error", "gain", "expected"),
    [(0, 1, jb.Code.OK), (1, 1, jb.Code.CONTRADICTED), (0, 1e-3, jb.Code.UNCERTAIN)],
)
def test_ok_needs_the_model_to_predict_the_last_episodes(error, gain, expected):
    task, algorithm = make_task(successes=[0.2, 0.8, 0.5]), jb.Solve(episodes=3000)
    state = algorithm.init(KEY, task)
    while not state.schedule.is_testing:
        state = algorithm.step(state, task)
    prediction = state.assessment.prediction
    prediction = prediction.replace(value=prediction.value + error, gain=prediction.gain * gain)
    state = state.replace(
        assessment=state.assessment.replace(prediction=prediction),
        schedule=state.schedule.replace(is_last=np.True_),
    )
    solution = algorithm.result(algorithm.step(state, task), task)
    assert solution.status.code == expected
    assert solution.value_bounds.lower <= 0.8 * HORIZON <= solution.value_bounds.upper
    assert np.isinf(solution.value_bounds.optimum) == (expected == jb.Code.CONTRADICTED)


def test_a_policy_that_is_measured_to_be_worse_than_uniform_actions_is_not_returned():
    earlier = jb.solve(KEY, make_task(successes=[1, 0, 0]), episodes=4000)
    task = make_task(successes=[0, 1, 1])
    solution = jb.solve(KEY, task, episodes=128, warm_start=earlier)
    value = jb.evaluate(KEY, task, solution.policy).mean_return
    assert not solution.status.ok
    assert value == pytest.approx(2 / 3 * HORIZON, abs=0.2)
    assert solution.value_bounds.lower <= value <= solution.value_bounds.upper


def make_ragged_log(is_terminal):
    """Action 0 earns 1 and action 1 earns 2, but every logged episode ends after action 1."""
    return jb.Trajectories.from_episodes(
        [
            {
                "observations": np.zeros(length + 1, np.int32),
                "actions": [0] * (length - 1) + [1],
                "rewards": [1.0] * (length - 1) + [2.0],
                "terminations": [False] * (length - 1) + [is_terminal],
                "truncations": [False] * (length - 1) + [not is_terminal],
            }
            for length in [1, 2, 3, 4] * 16
        ]
    )


@pytest.mark.parametrize("horizon", [2, 4, 6])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_logged_episodes_continue_after_truncation_but_not_after_termination(is_terminal, horizon):
    log = make_ragged_log(is_terminal)
    solution = jb.solve_offline(KEY, log, num_actions=2, horizon=horizon)
    expected = [0] * (horizon - 1) + [1] if is_terminal else [1] * horizon
    assert solution.policy.actions[:, 0].tolist() == expected
    assert solution.model.value() == pytest.approx(horizon + 1 if is_terminal else 2 * horizon)
    assert "estimates" in solution.status.message and not solution.value_bounds.is_measured


def test_an_offline_run_is_not_told_to_allow_more_episodes():
    status = jb.solve_offline(KEY, make_ragged_log(True), num_actions=3).status
    assert status.code == jb.Code.UNCERTAIN
    assert "allow more" not in status.message and "failed" not in status.message


@pytest.mark.slow
@pytest.mark.parametrize("is_batched", [False, True])
def test_vmap_over_budgets_and_thresholds_equals_plain_calls(is_batched, monkeypatch):
    """A CPU runs the elements in turn, and an accelerator runs one batched loop."""
    if is_batched:
        monkeypatch.setattr("jaxrl_bmdp.core.driver.call_unbatched", lambda function: function())

    def learn(episodes, max_regret):
        config = jb.SolveConfig(max_regret=max_regret)
        solution = jb.solve(KEY, task, episodes=episodes, config=config)
        return solution.episodes, solution.status.code, solution.policy.actions

    task = make_task(successes=[0.2, 0.8, 0.5])
    budgets, limits = np.int32([256, 3000, 3000]), np.float32([0.1, 0.1, 1e-3])
    results = jax.jit(jax.vmap(learn))(budgets, limits)
    assert results[1][1:].tolist() == [jb.Code.OK, jb.Code.UNCERTAIN]
    for index, arguments in enumerate(zip(budgets.tolist(), limits.tolist(), strict=True)):
        jax.tree.map(np.testing.assert_array_equal, jb.take(results, index), learn(*arguments))


@pytest.mark.slow
def test_solve_offline_under_jit_equals_a_plain_call():
    def learn(log):
        solution = jb.solve_offline(KEY, log, num_actions=2, horizon=3)
        return solution.status.code, solution.policy.actions, solution.value_bounds.lower

    log = make_ragged_log(True)
    jax.tree.map(np.testing.assert_allclose, jax.jit(learn)(log), learn(log))
