"""Checkpoints that earlier releases wrote, in format versions 1 and 2, resume."""

import contextlib
import shutil

import jax
import numpy as np
import pytest

import jaxrl_bmdp as jb
from jaxrl_bmdp.io.archive import VERSION, read_archive
from jaxrl_bmdp.io.checkpoints import Checkpoint
from jaxrl_bmdp.io.fingerprints import describe_value
from jaxrl_bmdp.io.nodes import decompose
from tests.storage.examples import CHECKPOINTED, CHECKPOINTS, make_env, replay_actions, run_example
from tests.storage.test_files import edit_manifest

pytestmark = [
    pytest.mark.usefixtures("disable_x64"),
    pytest.mark.filterwarnings("ignore:checkpoint .* was not made with"),
]

CONTINUED = [name for name in CHECKPOINTED if "solve" not in name]
"""The checkpoints that continue exactly. Those of `solve` and `pomdp.solve` may be warm starts."""


def copy_checkpoint(file_name, directory):
    return shutil.copy(CHECKPOINTS / file_name, directory)


@pytest.mark.parametrize("name", CONTINUED)
def test_a_finished_checkpoint_returns_its_result_without_a_step(name, tmp_path):
    path = copy_checkpoint(f"{name}.finished", tmp_path)
    result = run_example(name, checkpoint=path, callback=pytest.fail)
    episodes, observations, expected = jb.load(CHECKPOINTS / f"{name}.expected")
    assert result.episodes == episodes
    jax.tree.map(np.testing.assert_array_equal, replay_actions(result, observations), expected)


@pytest.mark.parametrize("name", CONTINUED)
def test_an_unfinished_checkpoint_restores_the_state_after_one_step(name, tmp_path, monkeypatch):
    """Stops before the next step, whose compilation takes far longer than the rest."""
    resume = Checkpoint.resume

    def check_state(checkpoint, initial_state):
        state = resume(checkpoint, initial_state)
        assert jax.eval_shape(lambda: state) == jax.eval_shape(lambda: initial_state)
        assert all("OwnDecoder" in description for description in decompose(state)[1])
        assert state.step == 1
        assert state.episodes > 0
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "resume", check_state)
    with pytest.raises(KeyboardInterrupt):
        run_example(name, checkpoint=copy_checkpoint(f"{name}.unfinished", tmp_path))


@pytest.mark.parametrize("name", ["musik-comp", "musik-tab", "lsvi-ucb", "format-2/musik-comp"])
def test_an_unfinished_checkpoint_runs_to_a_correct_result(name, tmp_path):
    path, log = copy_checkpoint(f"{name}.unfinished", tmp_path), []
    result = run_example(name, checkpoint=path, callback=log.append)
    assert log[0]["step"] == 2
    assert result.status.ok
    env, key = make_env(name), jax.random.key(1)
    if hasattr(result, "policy"):
        assert jb.evaluate(key, env, result.policy).mean_return > 0.95
    else:
        assert jb.analysis.cover_quality(key, env, result.cover).alpha.min() > 0.5
    assert read_archive(path, "checkpoint")[0] == VERSION
    assert run_example(name, checkpoint=path, callback=pytest.fail).episodes == result.episodes


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["finished", "unfinished"])
@pytest.mark.parametrize(
    ("name", "min_return"),
    [
        ("solve-exact", 0.95),
        ("solve-codebook", 0.95),
        ("pomdp-solve", -5),  # Listening throughout; 640 episodes may not give the optimum.
        ("pomdp-solve-encoder", 0.6),
    ],
)
def test_a_version_2_checkpoint_of_solve_gives_a_good_policy(name, min_return, suffix, tmp_path):
    name = f"format-2/{name}"
    path = copy_checkpoint(f"{name}.{suffix}", tmp_path)
    result = run_example(name, checkpoint=path)
    env, key = make_env(name), jax.random.key(1)
    assert jb.evaluate(key, env, result.policy).mean_return > min_return
    assert run_example(name, checkpoint=path, callback=pytest.fail).episodes == result.episodes


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("musik", {"samples": 700}, "samples was 600, and is now 700"),
        ("musik-comp", {"num_states": 4}, "num_states was 3, and is now 4"),
        ("musik", {"objective": jb.Contrastive()}, "objective was None"),
        ("musik-tab", {"thresholds": jb.Thresholds(rollout_bonus=1.0)}, "rollout_bonus was 3.0"),
        ("format-2/musik-comp", {"samples": 700}, "samples was 600, and is now 700"),
        ("lsvi-ucb", {"bonus": 0.5}, "bonus was"),
    ],
)
def test_a_changed_setting_is_refused(name, overrides, message, tmp_path):
    path = copy_checkpoint(f"{name}.unfinished", tmp_path)
    with pytest.raises(ValueError, match=message):
        run_example(name, checkpoint=path, **overrides)


@pytest.mark.parametrize(("bonus", "is_accepted"), [(3 / 5, True), (0.5, False)])
def test_lsvi_without_an_optimistic_prior_resumes_only_with_its_default_bonus(
    bonus, is_accepted, tmp_path
):
    path = copy_checkpoint("lsvi-ucb.finished", tmp_path)
    _, settings, _ = read_archive(path, "checkpoint")
    del settings["hopeful"]
    edit_manifest(path, contents=settings | {"bonus": describe_value(np.float32(bonus))})
    with contextlib.nullcontext() if is_accepted else pytest.raises(ValueError, match="bonus was"):
        assert run_example("lsvi-ucb", checkpoint=path, callback=pytest.fail).status.ok
