import pytest

from jaxrl_bmdp import cli


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty directory. Returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    return lambda line: (cli.main(line.split()), *capsys.readouterr())
