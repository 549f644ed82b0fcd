import json

import pytest

from jaxrl_bmdp import pomdp


@pytest.fixture
def run_json(run_cli):
    pomdp.write("tiger.pomdp", pomdp.tiger().replace(discount=0.95))
    return lambda line: json.loads(run_cli(f"{line} --json")[1])


def test_plan_applies_and_prints_the_discount(run_cli, run_json):
    assert run_json("plan tiger.pomdp --horizon 2")["value"] == pytest.approx(-1.95)
    assert run_json("plan tiger.pomdp --horizon 2 --discount 1")["value"] == pytest.approx(-2)
    assert run_json("plan tiger --horizon 2 --discount 0.5")["value"] == pytest.approx(-1.5)
    assert "horizon infinite, discount 0.95" in run_cli("plan tiger.pomdp")[1]


def test_a_policy_is_planned_written_and_evaluated(run_json):
    planned = run_json("plan tiger.pomdp --output tiger.policy")
    assert planned["value"] == pytest.approx(19.371, abs=1e-3)
    assert planned["value"] <= planned["upper_bound"] < 19.374
    evaluated = run_json("evaluate tiger.pomdp tiger.policy --horizon 200 --eval-episodes 4000")
    assert abs(evaluated["mean_return"] - 19.371) < 4 * evaluated["standard_error"] < 2.5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan tiger.pomdp --discount 1", "--horizon"),
        ("plan tiger.pomdp --discount 95", "discount must be from 0 to 1"),
        ("plan tiger.pomdp --output policy.txt", "must end in .alpha or .policy"),
        ("plan tiger.pomdp --horizon 3 --output a.alpha", "no --horizon"),
        ("plan tiger.pomdp --output missing/a.alpha", "writable directory"),
        ("plan tigre", "neither a file nor one of"),
        ("etc tiger.pomdp", "--horizon"),
        ("evaluate tiger.pomdp a.alpha", "--horizon"),
    ],
)
@pytest.mark.usefixtures("run_json")
def test_errors_name_the_flag(run_cli, line, message):
    status, _, error = run_cli(line)
    assert status == 2
    assert message in error
