import io
import sys

import jax
import numpy as np
import pytest

import jaxrl_bmdp as jb
from tests.toys import Greedy, Walk, assert_same

KEY = jax.random.key(0)
ENV = Walk(noise=0.1)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_host_jit_and_vmap_give_one_result():
    def learn(key):
        return jb.run(Greedy(), key, ENV)

    result = learn(KEY)
    assert result.policy.actions.tolist() == [2, 2, 2, 2]
    assert result.episodes == 4 * 32
    assert_same(result, jax.jit(learn)(KEY), 1e-6)
    batch = jax.vmap(learn)(jax.vmap(jax.random.key)(np.arange(2)))
    assert_same(result, jb.take(batch, 0), 1e-6)
    assert not np.allclose(result.means, batch.means[1])
    assert "2 of 2 ok" in repr(batch)


def test_the_callback_gets_python_numbers_after_each_step():
    log = []
    result = jb.run(Greedy(), KEY, ENV, callback=log.append)
    assert log == [
        {"step": layer + 1, "episodes": 32 * (layer + 1), "best": max(means)}
        for layer, means in enumerate(result.means.tolist())
    ]
    assert [type(log[0][name]) for name in ("step", "episodes", "best")] == [int, int, float]


def test_bad_data_raises_on_the_host_and_is_a_status_under_jit():
    broken = ENV.replace(pay=np.nan)
    with pytest.raises(ValueError, match=r"layer 0.*NaN"):
        jb.run(Greedy(), KEY, broken)
    status = jax.jit(jb.run)(Greedy(), KEY, broken).status
    assert (int(status.code), status.layer) == (jb.Code.NOT_FINITE, 0)


@pytest.mark.parametrize(
    ("stream", "progress", "shown"),
    [
        (Terminal, None, True),
        (Terminal, False, False),
        (io.StringIO, None, False),
        (io.StringIO, True, True),
    ],
)
def test_the_bar_shows_in_terminals_or_on_request(monkeypatch, stream, progress, shown):
    monkeypatch.setattr(sys, "stderr", stream())
    jb.run(Greedy(), KEY, ENV, progress=progress)
    assert ("Greedy" in sys.stderr.getvalue()) == shown


def test_traced_runs_are_silent(capsys):
    options = {"progress": True, "callback": pytest.fail}
    jax.eval_shape(lambda key: jb.run(Greedy(), key, ENV, **options), KEY)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("option", ["checkpoint", "devices"])
def test_traced_runs_refuse_what_they_cannot_do(option, tmp_path):
    options = {option: {"checkpoint": tmp_path / "run", "devices": jax.devices()}[option]}
    with pytest.raises(ValueError, match=f"{option} needs a plain call"):
        jax.jit(lambda key: jb.run(Greedy(), key, ENV, **options))(KEY)


class EarlyStoppingGreedy(Greedy):
    last_step: int = 2

    def is_finished(self, state):
        return state.step >= self.last_step


def test_is_finished_ends_the_run_and_num_steps_bounds_it():
    def count_episodes(last_step):
        return jb.run(EarlyStoppingGreedy(last_step=last_step), KEY, ENV).episodes

    assert [count_episodes(last_step) for last_step in (0, 2, 9)] == [0, 64, 128]
    assert jax.vmap(count_episodes)(np.array([0, 2, 9])).tolist() == [0, 64, 128]
