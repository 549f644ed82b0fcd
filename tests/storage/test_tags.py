"""Files refer to tags and stored field names, so Python names are free to change."""

import inspect

import flax.linen as nn
import pytest
from flax import struct

import jaxrl_bmdp as jb
from jaxrl_bmdp.core.results import Result, State
from jaxrl_bmdp.io import nodes, tags
from jaxrl_bmdp.io.settings import describe_settings, get_portable_settings
from tests.storage.examples import ENV_KEY
from tests.toys import Walk


@pytest.fixture
def registry(monkeypatch):
    """A copy of the classes by tag, which is discarded after the test."""
    monkeypatch.setattr(tags, "_CLASSES", dict(tags.get_stored_classes()))
    return tags.get_stored_classes()


def list_subclasses(cls):
    return [cls, *(each for child in cls.__subclasses__() for each in list_subclasses(child))]


def is_storable(cls):
    """Whether `cls` is public, or a network, result, state, algorithm, policy, cover or env."""
    if cls is jb.EncodedBatch:  # It exists only as the argument of a loss.
        return False
    is_public = any(cls in vars(module).values() for module in (jb, jb.analysis, jb.envs, jb.pomdp))
    is_concrete = not cls.__subclasses__() and not cls.__name__.startswith("_")
    has_protocol = any(
        inspect.isfunction(getattr(cls, name, None)) for name in ("act", "policy", "step")
    )
    return is_public or (
        is_concrete and (has_protocol or issubclass(cls, nn.Module | Result | State))
    )


def test_every_storable_class_has_a_tag():
    classes = (*list_subclasses(struct.PyTreeNode), *list_subclasses(nn.Module))
    library_classes = (cls for cls in classes if cls.__module__.startswith("jaxrl_bmdp."))
    storable = list(filter(is_storable, library_classes))
    assert jb.Uniform in storable
    assert [cls for cls in storable if tags.get_tag(cls) is None] == []


def test_a_renamed_class_reads_the_files_and_settings_of_the_original(registry, tmp_path):
    @tags.stored("test.settings")
    class Original(struct.PyTreeNode):
        size: int

    jb.save(tmp_path / "file.jb", Original(3))
    del registry["test.settings"]

    @tags.stored("test.settings", row_count="size")
    class Renamed(struct.PyTreeNode):
        row_count: int

    assert jb.load(tmp_path / "file.jb") == Renamed(3)
    original, renamed = (describe_settings(cls(3), ENV_KEY, Walk()) for cls in (Original, Renamed))
    assert get_portable_settings(original) == get_portable_settings(renamed)


def test_a_subclass_does_not_inherit_a_tag():
    class Subclass(jb.Uniform):
        pass

    assert isinstance(nodes.decompose(Subclass(3))[0], nodes.ForeignNode)


@pytest.mark.usefixtures("registry")
def test_a_duplicate_tag_and_an_unknown_field_are_refused():
    with pytest.raises(ValueError, match="already registered for Uniform"):
        tags.stored("core.uniform")(Walk)
    with pytest.raises(ValueError, match="Walk has no field 'length'"):
        tags.stored("test.walk", length="horizon")(Walk)
