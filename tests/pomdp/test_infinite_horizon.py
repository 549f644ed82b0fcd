import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_bmdp as jb
from benchmarks.pomdp_rocksample import make_rocksample
from jaxrl_bmdp import pomdp
from jaxrl_bmdp.pomdp.planning import controllers, lower_bound, regions
from tests.pomdp import brute_force

KEY = jax.random.key(0)
SEEDS = st.integers(0, 399)
TIGER = pomdp.tiger().replace(horizon=None, discount=0.95)
TIGER_VALUE = 19.37137
DEPTH = 8


def assert_bounds_hold(model, result, max_gap):
    optimum = brute_force.compute_stationary_value(model, DEPTH)
    policy_value = brute_force.compute_stationary_value(model, DEPTH, result.policy)
    # The most that the steps after `DEPTH` can change a return.
    truncation_error = np.abs(model.rewards).max() * model.discount**DEPTH / (1 - model.discount)
    assert result.value - truncation_error <= policy_value
    assert optimum <= result.upper_bound + truncation_error
    assert 0 <= result.upper_bound - result.value <= max_gap


def test_tiger_converges_to_its_published_value():
    result = pomdp.plan(TIGER)
    assert round(float(result.value), 3) == 19.371
    assert result.value <= TIGER_VALUE <= result.upper_bound + 1e-5 < TIGER_VALUE + 2e-3
    assert not result.exact


@given(SEEDS)
def test_bounds_enclose_the_brute_force_value(seed):
    model = brute_force.make_random_model(seed, horizon=None, discount=0.3)
    assert_bounds_hold(model, pomdp.plan(model, tolerance=1e-3), 1e-3)


@settings(max_examples=settings.default.max_examples // 4)
@given(st.integers(0, 35))
def test_bounds_hold_across_regions(seed):
    model = brute_force.make_ring_model(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regions, "_BRANCH_OVERHEAD", 1)
        patch.setattr(regions, "_SMALL_REGION_SIZE", 1)
        assert [len(each.states) for each in regions.make_region_model(model).regions] == [2] * 24
        assert_bounds_hold(model, pomdp.plan(model, tolerance=1e-3), 1e-3)


@given(SEEDS)
def test_bounds_hold_when_the_timeout_has_already_passed(seed):
    model = brute_force.make_random_model(seed, horizon=None, discount=0.3)
    assert_bounds_hold(model, pomdp.plan(model, timeout=0), np.inf)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_default_tolerance_follows_the_reward_scale(scale):
    result = pomdp.plan(TIGER.replace(rewards=scale * TIGER.rewards))
    assert [result.value, result.upper_bound] == pytest.approx([scale * TIGER_VALUE] * 2, rel=1e-4)


def test_the_default_tolerance_ignores_a_large_offset_of_the_rewards():
    result = pomdp.plan(TIGER.replace(rewards=TIGER.rewards + 1e6))
    assert result.value - 2e7 == pytest.approx(TIGER_VALUE, abs=0.25)


def test_large_branches_are_evaluated_like_small_ones(monkeypatch):
    monkeypatch.setattr(controllers, "_MAX_MERGED_ENTRIES", 0)
    assert pomdp.plan(TIGER).value == pytest.approx(TIGER_VALUE, abs=1e-3)


@pytest.mark.parametrize(("discount", "reward", "expected"), [(0, 1, -1), (0.9, 0, 0)])
def test_degenerate_models_have_their_values(discount, reward, expected):
    result = pomdp.plan(TIGER.replace(discount=discount, rewards=reward * TIGER.rewards))
    assert result.value == result.upper_bound == expected


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("options", [{}, {"sweeps": 30, "points": 8}])
def test_a_huge_penalty_that_can_be_avoided_changes_nothing(options):
    model = pomdp.make_model(
        start=[0.5, 0.5],
        transitions=[np.eye(2)] * 3,
        emissions=[np.eye(2)] * 3,
        rewards=[[0, 0], [1, -1e100], [-1e100, 1]],
        discount=0.5,
    )
    result = pomdp.plan(model, **options)
    assert [result.value, result.upper_bound] == pytest.approx([1, 1], rel=1e-4)
    assert jb.evaluate(KEY, model.replace(horizon=20), result.policy).mean_return > 0.999


def test_simulated_returns_agree_with_the_lower_bound_on_rocksample():
    model = make_rocksample(4, [(3, 1), (2, 1), (1, 3), (1, 0)])
    result = pomdp.plan(model, tolerance=3)
    evaluation = jb.evaluate(KEY, model.replace(horizon=60), result.policy)
    assert len(regions.make_region_model(model).regions) == 4 * 4 + 1
    assert result.value > 17
    assert result.value - 4 * evaluation.standard_error < evaluation.mean_return
    assert evaluation.mean_return < result.upper_bound + 4 * evaluation.standard_error


def test_an_interrupt_returns_the_best_plan_so_far(monkeypatch):
    improve_bound, values = lower_bound.LowerBound.improve_bound, []

    def interrupt_third_call(self, tolerance):
        if len(values) == 2:
            raise KeyboardInterrupt
        improve_bound(self, tolerance)
        values.append(self.best[0])

    monkeypatch.setattr(lower_bound.LowerBound, "improve_bound", interrupt_third_call)
    result = pomdp.plan(TIGER, tolerance=0)
    assert -20 < result.value == values[-1] <= TIGER_VALUE <= result.upper_bound + 1e-5


def test_progress_is_shown_on_request(capsys):
    pomdp.plan(TIGER, progress=True)
    assert "plan" in capsys.readouterr().err


def test_sweeps_run_under_jit_and_vmap():
    models = [brute_force.make_random_model(seed, None, discount=0.3) for seed in range(4)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    results = jax.jit(jax.vmap(lambda each: pomdp.plan(each, sweeps=15, points=16)))(stacked)
    for index, model in enumerate(models):
        result = jb.take(results, index)
        assert_bounds_hold(model, result, 0.2)
        assert result.value > brute_force.compute_stationary_value(model, DEPTH) - 1e-3


def test_sweeps_solve_tiger():
    result = pomdp.plan(TIGER, sweeps=100, points=16)
    assert result.value == pytest.approx(TIGER_VALUE, abs=2e-3)
    assert result.upper_bound > TIGER_VALUE


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pomdp.plan(TIGER.replace(discount=1)), "pass horizon .* or a discount below 1"),
        (lambda: jb.evaluate(KEY, TIGER, jb.Uniform(3)), "horizon="),
        (lambda: jb.etc(KEY, TIGER, num_states=2, num_observations=2, episodes=999), "horizon="),
        (lambda: pomdp.value(TIGER, jb.Uniform(3)), "horizon="),
        (lambda: pomdp.plan(TIGER, timeout=-1), "timeout must be at least 0"),
        (lambda: pomdp.plan(TIGER, tolerance=np.nan), "tolerance must be at least 0"),
        (lambda: jax.jit(lambda each: pomdp.plan(each, timeout=1))(TIGER), "pass sweeps"),
        (
            lambda: pomdp.plan(
                brute_force.make_random_model(0, discount=0.5).replace(horizon=None)
            ),
            "changes with the step",
        ),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()
