"""A user's objective and exploration rule, written with public names only."""

import flax.linen as nn
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct

import jaxrl_bmdp as jb
from jaxrl_bmdp.block.collection import collect_transitions
from jaxrl_bmdp.block.exploration import check_exploration
from tests.block.environments import KEYS, SIZES, make_lock, measure_alpha, measure_return


@struct.dataclass
class BrierScore:
    """Inverse kinematics with the squared error in place of the log loss."""

    weight: float = 1.0

    def init(self, key, num_features, num_labels):
        return 0.1 * jax.random.normal(key, (num_features, num_features, num_labels))

    def compute_loss(self, params, batch):
        table = jax.nn.softmax(params + jnp.log(batch.label_probabilities + 1e-9)[None, None])
        predictions = jnp.einsum("bi,bj,ijl->bl", batch.earlier, batch.later, table)
        errors = predictions - jax.nn.one_hot(batch.labels, table.shape[-1])
        return self.weight * (errors**2).sum(1).mean()


@struct.dataclass
class PowerLaw:
    """Prefers rarely visited targets if the exponent is negative."""

    exponent: float = -0.5

    def compute_priorities(self, key, visit_counts):
        return (1 + visit_counts) ** self.exponent


@struct.dataclass
class FixedPriorities:
    priorities: jax.Array

    def compute_priorities(self, key, visit_counts):
        return self.priorities


@struct.dataclass
class UniformCover:
    horizon: int = struct.field(pytree_node=False)
    num_states: int = struct.field(pytree_node=False, default=3)

    def policy(self, layer, index):
        return jb.Uniform(3)


TRAINING = jb.Training(optax.adamw(0.05, weight_decay=0.3), steps=150, batch_size=256, restarts=2)


@pytest.mark.parametrize("has_head", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("learner", "num_labels"), [(jb.musik, 15), (jb.musik_comp, 5)])
def test_the_cover_depends_on_the_objective_and_on_the_exploration_rule(
    learner, num_labels, has_head
):
    env = jb.envs.comb_lock(KEYS[0], horizon=3, num_actions=5, distractors=10)
    options = {"num_states": 3, "samples": 3000, "training": TRAINING}
    options["head"] = nn.Dense(num_labels) if has_head else None

    def learn_alpha(objective, exploration):
        result = learner(KEYS[1], env, objective=objective, exploration=exploration, **options)
        return measure_alpha(env, result).min()

    assert learn_alpha(BrierScore(), PowerLaw()) > 0.85
    assert learn_alpha(BrierScore(weight=0.0), PowerLaw()) < 0.75
    # The most visited target is the absorbing state, from which nothing can be learned.
    assert learn_alpha(BrierScore(), PowerLaw(exponent=9.0)) < 0.75


def test_psdp_trains_its_decoder_on_the_objective():
    env = jb.envs.comb_lock(KEYS[0], horizon=2, num_actions=3, distractors=10)
    options = {"num_states": 3, "samples": 2000, "training": TRAINING}
    for weight, is_optimal in ((1.0, True), (0.0, False)):
        result = jb.psdp(KEYS[1], env, UniformCover(2), objective=BrierScore(weight), **options)
        assert (measure_return(env, result) > 0.97) == is_optimal


@jax.jit
def collect_indices(key, exploration):
    cover, layer = UniformCover(5), jnp.int32(0)
    batch = collect_transitions(key, make_lock(), cover, layer, 900, exploration=exploration)
    return batch.roll_in, batch.actions


@hypothesis.given(st.lists(st.sampled_from([0.0, 1.0, 3.0, 1e38]), min_size=3, max_size=3))
def test_roll_ins_are_proportional_to_the_priorities_for_every_action(priorities):
    exploration = check_exploration(FixedPriorities(jnp.float32(priorities)), (3,))
    counts = np.zeros((3, 3))
    np.add.at(counts, collect_indices(KEYS[1], exploration), 1)
    weights = np.array(priorities if any(priorities) else [1, 1, 1])
    np.testing.assert_allclose(counts.T, [300 * weights / weights.sum()] * 3, atol=4)
    assert not counts[weights == 0].any()


@pytest.mark.parametrize("invalid", [-1.0, np.nan, np.inf])
def test_invalid_priorities_raise(invalid):
    exploration = FixedPriorities(jnp.float32([1, invalid, 1]))
    with pytest.raises(ValueError, match=r"layer 0: exploration.compute_priorities returned"):
        jb.musik_tab(KEYS[1], jb.envs.tabular(make_lock()), **SIZES, exploration=exploration)


def test_the_priorities_are_the_bonus_of_lsvi():
    env = jb.envs.tabular(jb.envs.comb_lock(KEYS[0], horizon=8))
    for exponent, is_optimal in ((-0.5, True), (0.5, False)):
        exploration = PowerLaw(exponent)
        result = jb.lsvi_ucb(KEYS[1], env, num_states=3, episodes=6000, exploration=exploration)
        assert (measure_return(env, result) == 1) == is_optimal


class RescaledKinematics(jb.InverseKinematics):
    def compute_loss(self, params, batch):
        return 2 * super().compute_loss(params, batch)


class UnreducedLoss(BrierScore):
    def compute_loss(self, params, batch):
        return batch.earlier.sum(1)


@pytest.mark.parametrize(
    ("objective", "expected"),
    [(jb.Contrastive(), True), (BrierScore(), False), (RescaledKinematics(), False)],
)
def test_proposals_need_evidence_that_belongs_to_the_loss(objective, expected):
    learner = jb.MusIK.create(make_lock(), **SIZES, objective=objective)
    assert learner.function_class.proposals == expected


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"objective": BrierScore}, TypeError, "objective must be an instance with `init` and"),
        ({"objective": UnreducedLoss()}, ValueError, r"compute_loss must return .* shape \(\)"),
        ({"objective": BrierScore(), "proposals": True}, ValueError, "compute_evidence"),
        ({"objective": BrierScore(), "head": nn.Dense(3)}, ValueError, "objective would be unused"),
        ({"exploration": len}, TypeError, "exploration must be an instance with"),
        ({"exploration": FixedPriorities(1.0)}, ValueError, r"priorities must .* shape \(3,\)"),
    ],
)
def test_protocol_violations_are_named(options, error, message):
    with pytest.raises(error, match=message):
        jb.psdp(KEYS[1], make_lock(), UniformCover(5), **SIZES, **options)
