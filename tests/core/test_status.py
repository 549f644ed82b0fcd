import jax
import numpy as np
import pytest

from jaxrl_bmdp import Code, Status

POLICY_MAY_BE_GOOD = (Code.UNCERTAIN, Code.NOT_MARKOV, Code.CONTINUOUS_STATES)


def test_the_first_failure_is_kept():
    status = Status.healthy().flag(False, Code.DIVERGED, 1)
    assert (bool(status.ok), status.layer, status.message) == (True, -1, "ok")
    status = status.flag(True, Code.STALLED, 3).flag(True, Code.CONTRADICTED, 2)
    assert (bool(status.ok), int(status.code), status.layer) == (False, Code.STALLED, 3)


@pytest.mark.parametrize("code", list(Code)[1:])
def test_every_failure_names_its_layer_and_a_fix(code):
    status = Status.healthy().flag(True, code, 7)
    assert status.message.startswith(("failed at layer 7: ", "not certified at layer 7: "))
    assert ("failed" in status.message) == (code not in POLICY_MAY_BE_GOOD)
    assert "; " in status.message
    if code in (Code.NOT_FINITE, Code.OUT_OF_RANGE, Code.INVALID_PRIORITIES, Code.INVALID_ACTION):
        with pytest.raises(ValueError, match="layer 7"):
            status.raise_on_bad_input()
    else:
        status.raise_on_bad_input()


def test_each_seed_has_its_own_status():
    data = np.array([[0.0, 1.0], [0.0, np.inf], [np.nan, 0.0]], np.float32)
    status = jax.vmap(lambda row: Status.healthy().flag_not_finite(2, row))(data)
    assert status.layer.tolist() == [-1, 2, 2]
    assert status.message == "1 of 3 ok"


def test_a_failure_without_a_layer_names_none():
    assert Status.healthy().flag(True, Code.UNCERTAIN, -1).message.startswith("not certified: the")
