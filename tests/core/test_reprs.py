import jax
import numpy as np

import jaxrl_bmdp as jb
from tests.toys import GreedyResult

STATUS = jb.Status(np.array(jb.Code.STALLED), np.array(2))
RESULT = GreedyResult(
    np.array(128, np.int32), STATUS, jb.OpenLoop(np.zeros(40, int)), np.zeros((40, 3))
)


def test_a_result_shows_its_status_and_sizes_but_not_its_arrays():
    assert repr(RESULT).endswith("episodes=128, with policy, means)")
    assert str(RESULT).splitlines() == [
        "GreedyResult(",
        "    episodes=128,",
        f"    status={STATUS.message!r},",
        "    policy=OpenLoop(horizon=40),",
        "    means=float64[40, 3],",
        ")",
    ]


def test_a_result_can_be_printed_whatever_its_leaves_are():
    shown = []
    jax.eval_shape(lambda result: shown.append(f"{result!r} {result}"), RESULT)
    assert "episodes=int32[]" in shown[0]
    assert "means=(40, 3)" in str(jax.tree.map(np.shape, RESULT))
    assert "means=0," in str(jax.tree.map(np.sum, RESULT))


def test_an_environment_shows_its_sizes():
    env = jb.envs.comb_lock(jax.random.key(0), horizon=5)
    assert "LatentModel(horizon=5, num_states=3, num_actions=10)" in repr(env)
    assert len(repr(env)) < 200
