import json

import jax
import pytest

import jaxrl_bmdp as jb
from jaxrl_bmdp import cli
from jaxrl_bmdp.cli import block, flags

LOCK = "comb-lock --horizon 5"


def test_the_summary_compares_the_return_with_the_optimum(run_cli):
    status, out, err = run_cli(f"solve {LOCK}")
    rows = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert (status, err) == (0, "")
    assert list(rows)[:4] == ["environment", "status", "episodes", "seconds"]
    assert rows["environment"] == "comb-lock: horizon 5, 3 states, 10 actions"
    assert rows["return"] == "1.000 +/- 0.000 over 1,000 fresh episodes (optimum 1.000)"


def test_json_reports_the_run_that_the_library_makes_from_that_seed(run_cli):
    status, out, err = run_cli(f"solve --seed 7 {LOCK} --dense --json --progress --save run.jb")
    report, keys = json.loads(out), jax.random.split(jax.random.key(7), 3)
    solution = jb.solve(keys[1], jb.envs.comb_lock(keys[0], horizon=5, dense=True), num_states=3)
    assert (status, report["ok"], report["episodes"]) == (0, True, solution.episodes)
    assert report["mean_return"] == pytest.approx(1.4) == report["optimal_value"]
    assert "Solve" in err
    assert (jb.load("run.jb").examples == solution.examples).all()


def test_a_failed_run_exits_with_one_and_names_the_layer(run_cli):
    status, out, _ = run_cli(f"musik-tab {LOCK} --samples 10 --json")
    report = json.loads(out)
    assert (status, report["ok"]) == (1, False)
    assert report["status"]["message"].startswith(f"failed at layer {report['status']['layer']}")


def test_a_saved_cover_reports_alpha_and_is_reused_by_psdp(run_cli):
    status, out, _ = run_cli("musik-tab twins --samples 200 --save cover.jb --json")
    cover_report = json.loads(out)
    assert (status, cover_report["episodes"]) == (0, 4 * 200 * 6)
    assert cover_report["alpha_by_layer"] == [1, 1, 1, 1]
    status, out, _ = run_cli("psdp twins --tabular --samples 200 --cover cover.jb --json")
    report = json.loads(out)
    assert (status, report["mean_return"]) == (0, 1)
    assert report["episodes"] == cover_report["episodes"] + 4 * 200


def test_plots_are_written(run_cli, tmp_path):
    status, out, _ = run_cli(f"solve {LOCK} --plots figures/lock --json")
    paths = [tmp_path / path for path in json.loads(out)["plots"]]
    names = {"confusion", "coverage", "examples", "latent-graph", "learning-curves"}
    assert (status, {path.stem for path in paths}) == (0, names)
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in paths)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("slove comb-lock", "invalid choice: 'slove'"),
        ("solve lock", "invalid choice: 'lock'"),
        ("solve comb-lock --horizon ten", "--horizon: invalid int value"),
        ("solve comb-lock --horizon 0", "horizon must be at least 1"),
        (f"solve {LOCK} --episodes 3", "episodes"),
        (f"solve {LOCK} --eval-episodes 0", "--eval-episodes must be at least 1"),
        (f"solve {LOCK} --samples 5", "unrecognized arguments: --samples"),
        (f"solve {LOCK} --seed -1", "--seed must be from 0"),
        (f"solve {LOCK} --save absent/run.jb", "--save must name a file"),
        ("solve twins --horizon 3", "twins has no --horizon; its options are --paid"),
        ("musik-tab simplex-lock --horizon 5", "simplex-lock has no tabular form"),
        (f"musik {LOCK} --samples 0 --json", "samples must be at least 1"),
        (f"psdp {LOCK} --cover absent.jb", "No such file"),
    ],
)
def test_bad_input_gets_one_line(run_cli, line, message):
    status, out, err = run_cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("jaxrl-bmdp: error: ")
    assert message in err


@pytest.mark.parametrize("name", block.LEARNERS)
def test_every_learner_gets_its_checkpoint(run_cli, name):
    status, _, err = run_cli(f"{name} {LOCK} --checkpoint absent/run")
    assert status == 2
    assert "could not write absent/run" in err


@pytest.mark.parametrize("command", cli.COMMANDS, ids=lambda command: command.name)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command.name, "--help"])
    assert "--json" in capsys.readouterr().out


@pytest.mark.parametrize("factory", block.ENVIRONMENTS.values(), ids=block.ENVIRONMENTS)
def test_every_environment_has_flags_and_requires_none(factory):
    assert flags.get_options(factory)
    assert jax.eval_shape(factory, jax.random.key(0)).horizon >= 4
