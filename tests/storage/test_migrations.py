"""The tables of conversions from version 2 apply to results, states and settings."""

import jax
import pytest
from flax import struct

import jaxrl_bmdp as jb
from jaxrl_bmdp.io import archive, migrations, tags
from jaxrl_bmdp.io.migrations.tables import rename_fields
from jaxrl_bmdp.io.nodes import Node
from tests.storage.examples import FIXTURES
from tests.storage.test_files import edit_manifest
from tests.toys import Greedy, Walk

KEY = jax.random.key(0)


@pytest.mark.parametrize("name", ["values", "format-2/values"])
def test_a_conversion_applies_to_the_nested_nodes_of_earlier_versions_only(
    name, monkeypatch, tmp_path
):
    def convert_uniform(fields):
        return Node("core.uniform", {"num_actions": fields["num_actions"] + 1})

    monkeypatch.setitem(migrations.VERSION_2_CLASSES, "core.uniform", convert_uniform)
    policy = jb.load(FIXTURES / f"{name}.jb")["policy"]
    assert policy.second == jb.Uniform(4)
    jb.save(tmp_path / "policy.jb", policy)
    assert jb.load(tmp_path / "policy.jb").second == jb.Uniform(4)


@pytest.mark.filterwarnings("ignore:checkpoint .* was not made with")
def test_a_version_2_checkpoint_gets_new_settings_and_a_new_state(monkeypatch, tmp_path):
    monkeypatch.setattr(tags, "_CLASSES", dict(tags.get_stored_classes()))

    @tags.stored("test.config")
    class Config(struct.PyTreeNode):
        row_count: int = 1

    def run_with(config):
        return jb.run(Greedy(optimizer=config), KEY, Walk(), checkpoint=path, callback=log.append)

    path, log = tmp_path / "run.checkpoint", []
    run_with(Config(5))
    contents = archive.read_archive(path, "checkpoint")[1]
    settings = contents["settings"]
    settings |= {"optimizer.size": settings.pop("optimizer.row_count"), "optimizer.removed": "0"}
    settings |= {"algorithm": "test.greedy", "samples": "7", "software": "an earlier release"}
    settings["optimizer"] = "test.config"  # A class of the library has no code hash.
    edit_manifest(path, version=2, contents=contents)

    def restart_at_step_3(saved):
        saved.settings["algorithm"] = saved.current_settings["algorithm"]
        saved.drop_setting("samples")
        return saved.initial_state.replace(step=saved.initial_state.step + 3)

    renaming = rename_fields("test.config", size="row_count", removed=None)
    monkeypatch.setitem(migrations.VERSION_2_CLASSES, "test.config", renaming)
    monkeypatch.setitem(migrations.VERSION_2_CHECKPOINTS, "test.greedy", restart_at_step_3)
    with pytest.raises(ValueError, match=r"optimizer\.row_count was 5, and is now 6"):
        run_with(Config(6))
    log.clear()
    run_with(Config(5))
    assert [metrics["step"] for metrics in log] == [4]
