import errno
import json
import os
import pickle
import stat
import sys
import zipfile

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from flax.core import FrozenDict
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_bmdp as jb
from jaxrl_bmdp.io.archive import VERSION
from jaxrl_bmdp.representation.networks import MLP
from tests.toys import assert_same

POLICY = jb.switch(jb.OpenLoop(np.arange(300, dtype=np.int32)), jb.Uniform(3), at=2)


class UserNetwork(nn.Module):
    width: int

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(self.width)(obs)


class UserState(struct.PyTreeNode):
    weights: jax.Array
    decoder: nn.Module = struct.field(pytree_node=False)


@pytest.fixture
def path(tmp_path):
    jb.save(tmp_path / "policy.jb", POLICY)
    return tmp_path / "policy.jb"


def edit_manifest(path, **changes):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | changes)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def test_every_supported_type_round_trips(path):
    arrays = {
        "strided": np.arange(12, dtype=np.float32).reshape(3, 4).T[::2],
        "empty": np.zeros((0, 2), np.uint8),
        "nested": [np.True_, (None, FrozenDict({"keys": jax.random.split(jax.random.key(3))}))],
        "policy": POLICY,
    }
    plain = (1, 2.5, float("inf"), "naïve\n", True, np.dtype("int8"), {3: ()}, MLP(3, (4, 5)))
    spec = jax.ShapeDtypeStruct((2,), np.float32)
    jb.save(path, (arrays, plain, spec, jnp.array([1.5, -2], jnp.bfloat16)))
    loaded = jb.load(path)
    assert_same(loaded[0], arrays)
    assert loaded[1:3] == (plain, spec)
    assert (loaded[3].dtype, loaded[3].tolist()) == (jnp.bfloat16, [1.5, -2])


def test_an_environment_round_trips(path):
    env = jb.envs.comb_lock(jax.random.key(0), horizon=5)
    jb.save(path, env)
    assert_same(jb.load(path), env)


def test_equal_results_give_equal_bytes(path):
    before = path.read_bytes()
    jb.save(path, jb.load(path))
    assert path.read_bytes() == before


def test_user_objects_come_from_like_and_their_arrays_from_the_file(path):
    saved = UserState(np.ones(2, np.float32), UserNetwork(3))
    jb.save(path, (saved, UserNetwork(4)))
    with pytest.raises(ValueError, match=r"your own UserState.*UserNetwork\(width=3.*like="):
        jb.load(path)
    with pytest.raises(
        ValueError, match=r"your own UserNetwork\(width=4.*contains .*UserNetwork\(width=5"
    ):
        jb.load(path, like=(saved, UserNetwork(5)))
    state, module = jb.load(path, like=[UserNetwork(4), saved.replace(weights=np.zeros(7))])
    assert_same(state, saved)
    assert module == UserNetwork(4)


@given(st.floats(0, 1, exclude_max=True))
def test_a_file_truncated_at_any_offset_is_refused(tmp_path_factory, fraction):
    path = tmp_path_factory.mktemp("truncated") / "policy.jb"
    jb.save(path, POLICY)
    os.truncate(path, int(fraction * path.stat().st_size))
    with pytest.raises(ValueError, match="truncated"):
        jb.load(path)


def test_a_changed_byte_in_an_array_is_detected(path):
    data = bytearray(path.read_bytes())
    data[data.index(np.int32(200).tobytes() + np.int32(201).tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="fails its checksum"):
        jb.load(path)


def test_foreign_files_are_refused(path):
    edit_manifest(path, format="another")
    np.savez(path.with_name("arrays.npz"), weights=np.ones(2))
    path.with_name("list.pickle").write_bytes(pickle.dumps([1, 2]))
    for foreign in path.parent.iterdir():
        with pytest.raises(ValueError, match="not in jaxrl_bmdp format"):
            jb.load(foreign)


def test_a_newer_file_requires_an_upgrade(path):
    edit_manifest(path, version=VERSION + 1)
    with pytest.raises(ValueError, match=rf"version {VERSION + 1}, which is newer.*upgrade"):
        jb.load(path)


def test_an_unknown_class_is_named_and_not_imported(path):
    edit_manifest(path, contents={"class": "tabnanny.NannyNag()", "fields": {}})
    with pytest.raises(ValueError, match=r"NannyNag.*this release does not have"):
        jb.load(path)
    assert "tabnanny" not in sys.modules


def test_a_full_disk_leaves_the_existing_file_unchanged(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"could not write .*policy\.jb: No space left") as caught:
        jb.save(path, jb.Uniform(2))
    assert caught.value.errno == errno.ENOSPC
    assert list(path.parent.iterdir()) == [path]
    assert_same(jb.load(path), POLICY)


def test_bad_arguments_are_named(path):
    with pytest.raises(TypeError, match=r"use save\(path, result\)"):
        jb.save(POLICY, path)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda policy: jb.save(path, policy))(POLICY)
    with pytest.raises(FileNotFoundError):
        jb.load(path.with_name("absent"))


def test_save_writes_through_a_symbolic_link(path, tmp_path_factory):
    link = tmp_path_factory.mktemp("links") / "latest.jb"
    link.symlink_to(os.path.relpath(path, link.parent))
    jb.save(link, jb.Uniform(2))
    assert link.is_symlink()
    assert jb.load(path) == jb.Uniform(2)
    path.unlink()
    jb.save(link, jb.Uniform(4))
    assert jb.load(path) == jb.Uniform(4)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_save_keeps_the_mode_of_an_existing_file(path, mode):
    path.chmod(mode)
    jb.save(path, jb.Uniform(2))
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_new_file_has_the_default_mode(path):
    reference = path.with_name("reference")
    reference.touch()
    assert path.stat().st_mode == reference.stat().st_mode


def test_save_replaces_only_regular_files(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for target in (pipe, tmp_path):
        with pytest.raises(OSError, match="not a regular file"):
            jb.save(target, POLICY)
    assert pipe.is_fifo()
