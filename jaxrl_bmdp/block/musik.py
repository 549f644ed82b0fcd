"""Algorithm 1 of the MusIK paper: multi-step inverse kinematics."""

from typing import ClassVar, Unpack

from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.trees import make_stacked_zeros
from jaxrl_bmdp.block.cover_learner import CoverLearner, CoverState
from jaxrl_bmdp.block.covers import BackwardCover
from jaxrl_bmdp.block.ikdp import run_ikdp
from jaxrl_bmdp.block.learner import LearnerOptions, get_run_options
from jaxrl_bmdp.core import driver
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.results import CoverResult
from jaxrl_bmdp.core.validation import get_observation_spec
from jaxrl_bmdp.io.tags import stored


@stored("block.musik")
class MusIK(CoverLearner):
    """`musik` as an `init`/`step` pair. Make one with `create`. Each `step` is one call of IKDP."""

    has_rollout_labels: ClassVar[bool] = True

    @jit
    def init(self, key: Array, env: Environment) -> CoverState:
        policy = self.function_class.create_policy(get_observation_spec(env), self.num_states)
        policies = make_stacked_zeros(policy, env.horizon, env.horizon)
        cover = BackwardCover(policies, env.horizon, self.num_states, env.num_actions)
        return self.create_state(key, env, cover)

    @jit
    def step(self, state: CoverState, env: Environment) -> CoverState:
        goal = state.step + 1
        return run_ikdp(self, state, env, goal).replace(step=goal)


def musik(
    key: Array,
    env: Environment,
    *,
    num_states: int,
    samples: int,
    **options: Unpack[LearnerOptions],
) -> CoverResult:
    """Learns a policy cover of a Block MDP, without rewards or any minimum reachability.

    For every pair of layers t < h it collects a data set, and solves

        max over f and φ of  Σ log f((action at t, roll-out index) | φ(x_t), φ(x_h)).

    That takes `samples * H * (H - 1) / 2` episodes. The policies are not Markov: they remember an
    index. Unlike the paper, which has one φ for both layers, each layer gets its own decoder.

    Reference: Mhammedi, Foster and Rakhlin, "Representation Learning with Multi-Step Inverse
    Kinematics", ICML 2023, Algorithms 1 to 3.

    Args:
        num_states: A bound on the number of latent states in one layer.
        samples: The episodes in each data set (n).
        **options: See `LearnerOptions`.

    >>> import jax
    >>> import jaxrl_bmdp as jb
    >>> env = jb.envs.comb_lock(jax.random.key(0), horizon=5, num_actions=3)
    >>> jb.musik(jax.random.key(1), env, num_states=3, samples=600)
    CoverResult(status='ok', episodes=6000, with cover)
    """
    algorithm = MusIK.create(env, num_states=num_states, samples=samples, **options)
    return driver.run(algorithm, key, env, **get_run_options(options))
