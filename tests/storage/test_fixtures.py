"""Results that earlier releases saved, in format versions 1 and 2, load and act as they did."""

import jax
import numpy as np
import pytest

import jaxrl_bmdp as jb
from tests.storage.examples import (
    EXAMPLES,
    FIXTURES,
    VALUES,
    OwnDecoder,
    make_env,
    make_values,
    replay_actions,
)
from tests.toys import assert_same

pytestmark = pytest.mark.usefixtures("disable_x64")


def load_fixture(name):
    return jb.load(FIXTURES / f"{name}.jb", like=OwnDecoder(3) if "own" in name else None)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_released_result_takes_the_recorded_actions(name):
    result, observations, expected = load_fixture(name)
    actions = replay_actions(result, observations)
    assert actions.keys() == expected.keys()
    for part in expected:
        assert len(np.unique(expected[part])) > 1
        np.testing.assert_array_equal(actions[part], expected[part])


@pytest.mark.parametrize("name", [*EXAMPLES, *VALUES])
def test_a_released_file_round_trips_through_the_current_format(name, tmp_path):
    loaded = load_fixture(name)
    jb.save(tmp_path / "copy.jb", loaded)
    assert_same(jb.load(tmp_path / "copy.jb", like=OwnDecoder(3)), loaded)


@pytest.mark.parametrize("name", VALUES)
def test_released_values_have_the_types_of_newly_constructed_ones(name):
    assert jax.eval_shape(lambda: load_fixture(name)) == jax.eval_shape(make_values)


@pytest.mark.parametrize("name", VALUES)
def test_released_environments_equal_newly_constructed_ones(name):
    values = load_fixture(name)
    assert_same(values["lock"], make_env("musik"))
    assert_same(values["tiger"], make_env("etc"))


def test_a_result_with_a_user_decoder_requires_like():
    with pytest.raises(ValueError, match=r"your own OwnDecoder\(outputs=3.*like="):
        jb.load(FIXTURES / "solve-own-decoder.jb")
