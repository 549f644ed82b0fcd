"""The command line's compilation cache."""

import os
import subprocess
import sys

import jax
import pytest

from jaxrl_bmdp.cli.cache import is_private_directory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses XDG paths and POSIX modes")


def run_subprocess(cache_home, *flags, **variables):
    """Runs a command that compiles a few small programs and then fails. Returns other stderr."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    process = subprocess.run(
        [sys.executable, "-m", "jaxrl_bmdp", "solve", "twins", "--paid", "2", *flags],
        env=inherited | variables | {"XDG_CACHE_HOME": str(cache_home)},
        capture_output=True,
        text=True,
    )
    *lines, error = process.stderr.splitlines()
    assert error == "jaxrl-bmdp: error: paid must be from 0 to 1, but is 2"
    return [line for line in lines if "cach" in line]


def test_a_read_error_is_shown_and_deletes_no_entry(tmp_path):
    assert not run_subprocess(tmp_path)
    truncated, *_ = entries = sorted((tmp_path / "jaxrl-bmdp").iterdir())
    truncated.write_bytes(truncated.read_bytes()[:100])
    contents = [entry.read_bytes() for entry in entries]
    assert any("Error reading" in line for line in run_subprocess(tmp_path))
    assert [entry.read_bytes() for entry in entries] == contents


@pytest.mark.parametrize(("flags", "expected"), [((), {"custom"}), (("--no-cache",), set())])
def test_the_jax_variable_chooses_the_directory(tmp_path, flags, expected):
    run_subprocess(tmp_path, *flags, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "custom"))
    assert {path.parent.name for path in tmp_path.glob("*/*")} == expected


def test_no_cache_applies_to_one_command(run_cli):
    with_cache = jax.config.values["jax_enable_compilation_cache"]
    assert run_cli("solve twins --paid 2 --no-cache")[0] == 2
    assert jax.config.values["jax_enable_compilation_cache"] == with_cache


@pytest.mark.parametrize("is_url", [False, True])
def test_a_directory_that_others_can_write_to_is_not_used(tmp_path, is_url):
    directory = tmp_path / "jaxrl-bmdp"
    directory.mkdir()
    directory.chmod(0o777)
    variables = {"JAX_COMPILATION_CACHE_DIR": directory.as_uri()} if is_url else {}
    (message,) = run_subprocess(tmp_path, **variables)
    assert message.endswith(f"other users can modify {directory}")
    assert not list(directory.iterdir())


@pytest.mark.parametrize(
    ("parent_mode", "mode", "expected"),
    [
        (0o755, 0o755, True),
        (0o1777, 0o700, True),
        (0o777, 0o700, False),
        (0o755, 0o770, False),
        (0o755, 0o1777, False),
    ],
)
def test_privacy_depends_on_the_directory_and_its_ancestors(tmp_path, parent_mode, mode, expected):
    directory = tmp_path / "parent" / "cache"
    directory.mkdir(parents=True)
    directory.parent.chmod(parent_mode)
    directory.chmod(mode)
    assert is_private_directory(directory) == expected


def test_a_directory_of_another_user_is_not_private(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert not is_private_directory(tmp_path)
