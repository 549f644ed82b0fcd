"""What `solve` saved in format version 1 is a warm start."""

import shutil

import jax
import numpy as np
import pytest

import jaxrl_bmdp as jb
from jaxrl_bmdp.envs.emissions import Memoryless
from tests.storage.examples import CHECKPOINTS, FIXTURES, make_env, run_example

pytestmark = pytest.mark.filterwarnings("ignore:checkpoint .* was not made with")


@pytest.mark.parametrize("suffix", ["finished", "unfinished"])
def test_a_version_1_checkpoint_guides_the_first_episodes(suffix, tmp_path):
    path = shutil.copy(CHECKPOINTS / f"solve.{suffix}", tmp_path)
    solution = run_example("solve", checkpoint=path)
    assert solution.status.ok
    assert jb.evaluate(jax.random.key(1), make_env("solve"), solution.policy).mean_return > 0.95
    assert run_example("solve", checkpoint=path, callback=pytest.fail).episodes == solution.episodes


def test_a_version_1_solution_leads_the_first_episodes_to_its_states():
    earlier = jb.load(FIXTURES / "solve.jb")[0]
    examples = earlier.examples
    emission = Memoryless(lambda key, state, layer: examples[layer, state, 0])
    env = make_env("solve").replace(model=earlier.model, emission=emission)
    buffer = jb.Solve(warm_start=earlier).init(jax.random.key(0), env).buffer
    codes = earlier.decode(2, buffer.observations[: buffer.count, 2])
    # Uniform actions can still earn the last reward in 1 of 9 episodes.
    assert np.mean(earlier.model.action_values()[2, codes].max(1) > 0.9) > 0.25
