import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import jaxrl_bmdp as jb
from jaxrl_bmdp.representation.networks import Linear
from tests.block.environments import (
    KEYS,
    SIZES,
    make_diamonds,
    make_lock,
    make_pure_noise,
    measure_alpha,
    measure_return,
    replace_transitions,
)


def run_tabular_musik(key, env, **sizes):
    return jb.musik_tab(key, jb.envs.tabular(env), **sizes)


DECODER_LEARNERS = [jb.musik, jb.musik_comp]


@pytest.mark.parametrize(("learner", "data_sets"), [(jb.musik, 10), (jb.musik_comp, 4)])
def test_covers_the_lock_with_the_papers_number_of_episodes(learner, data_sets):
    result = learner(KEYS[1], make_lock(), **SIZES)
    assert result.status.ok
    assert result.episodes == 600 * data_sets
    assert measure_alpha(make_lock(), result).min() > 0.9


def test_only_the_full_algorithm_covers_diamonds():
    env = make_diamonds()
    assert measure_alpha(env, jb.musik(KEYS[1], env, **SIZES))[4] == 1
    assert measure_alpha(env, jb.musik_comp(KEYS[1], env, **SIZES))[4] < 0.7


@pytest.mark.parametrize(
    "env",
    [make_diamonds(), jb.envs.twins(KEYS[0]), make_lock(side_chain=True)],
    ids=["diamonds", "twins", "chain"],
)
def test_tabular_policy_i_reaches_state_i_nearly_as_well_as_any(env):
    env = jb.envs.tabular(env)
    result = jb.musik_tab(KEYS[1], env, num_states=env.num_states, samples=600)
    assert result.status.ok
    best, last = jb.analysis.best_reach(env), env.horizon - 1
    for state in range(env.num_states):
        played = jb.rollout(KEYS[2], env, result.cover.policy(last, state), episodes=2000)
        assert (played.observations[:, last] == state).mean() >= 0.8 * best[last, state]


def test_policies_act_uniformly_from_their_layer_on():
    policy = jb.musik(KEYS[1], make_lock(), **SIZES).cover.policy(2, 0)
    actions = jb.rollout(KEYS[2], make_lock(), policy, episodes=2000).actions
    np.testing.assert_allclose(np.bincount(actions[:, 2:].ravel()) / 6000, 1 / 3, atol=0.03)


def test_a_cover_refuses_indices_that_it_lacks():
    cover = jb.musik_comp(KEYS[1], make_lock(), **SIZES).cover
    with pytest.raises(ValueError, match="layer must be from 0 to 4"):
        cover.policy(5, 0)
    with pytest.raises(ValueError, match="index must be from 0 to 2"):
        cover.policy(0, 3)


@pytest.mark.parametrize("learner", [*DECODER_LEARNERS, run_tabular_musik])
@pytest.mark.parametrize("layers", [[0], [2], [2, 3]])
@pytest.mark.parametrize(
    "transitions", [np.eye(3), np.full((3, 3), 1 / 3)], ids=["stay", "scatter"]
)
def test_layers_that_ignore_the_action_are_ok(learner, layers, transitions):
    assert learner(
        KEYS[1], replace_transitions(make_lock(), layers, transitions), **SIZES
    ).status.ok


@pytest.mark.parametrize("learner", [*DECODER_LEARNERS, run_tabular_musik])
def test_a_stall_names_its_layer(learner):
    status = learner(
        KEYS[1], replace_transitions(make_lock(), [1], np.eye(3)[[2, 2, 2]]), **SIZES
    ).status
    assert (status.code, status.layer) == (jb.Code.STALLED, 2)


@pytest.mark.parametrize("learner", DECODER_LEARNERS)
def test_pure_noise_is_not_ok(learner):
    status = learner(KEYS[1], make_pure_noise(), **SIZES).status
    assert (status.code, status.layer) == (jb.Code.STALLED, 1)


def test_too_few_samples_to_try_each_action_in_each_state_is_not_ok():
    assert (
        run_tabular_musik(KEYS[1], make_lock(), num_states=3, samples=4).status.code
        == jb.Code.STALLED
    )


def test_a_cover_that_new_episodes_refute_is_contradicted():
    algorithm, env = jb.MusIKComp.create(make_lock(), **SIZES), make_lock()
    state = algorithm.step(algorithm.init(KEYS[1], env), env)
    blocked = replace_transitions(env, [0], np.eye(3)[[2, 2, 2]])
    status = algorithm.step(state, blocked).status
    assert (status.code, status.layer) == (jb.Code.CONTRADICTED, 1)


@pytest.mark.parametrize(("probability", "ok"), [(0.06, True), (0.3, False)])
def test_missing_a_code_contradicts_a_cover_unless_the_code_is_negligible(probability, ok):
    algorithm, env = jb.MusIKComp.create(make_lock(), **SIZES), make_lock()
    state = algorithm.step(algorithm.init(KEYS[1], env), env)
    bound = state.coverage_bound.replace(probabilities=np.full(3, probability, np.float32))
    state = state.replace(coverage_bound=bound)
    blocked = replace_transitions(env, [0], np.eye(3)[[2, 2, 2]])
    assert algorithm.step(state, blocked).status.ok == ok


@pytest.mark.parametrize("learner", DECODER_LEARNERS)
def test_nan_observations_raise(learner):
    env = make_lock().replace(emission=make_lock().emission.replace(noise=float("nan")))
    with pytest.raises(ValueError, match=r"layer 0: env gave an observation .* NaN"):
        learner(KEYS[1], env, **SIZES)


class SmallDecoder(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(3)(nn.tanh(nn.Dense(16)(obs)))


def test_ikdp_step_trains_a_custom_decoder_through_distractors():
    env = make_lock(distractors=10)
    learner = jb.MusIK.create(env, num_states=3, samples=2000, decoder=SmallDecoder())
    assert not learner.function_class.proposals
    state = learner.init(KEYS[1], env)
    for goal in range(1, env.horizon):
        for layer in reversed(range(goal)):
            state = jb.ikdp_step(learner, state, env, layer, goal)
    result = learner.result(state, env)
    assert result.status.ok
    assert result.episodes == 10 * 2000
    assert measure_alpha(env, result).min() > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("learner", [jb.musik_comp, jb.homer])
def test_training_alone_covers_a_lock_with_distractors(learner):
    env = make_lock(distractors=10)
    result = learner(KEYS[1], env, num_states=3, samples=2000, proposals=False)
    assert result.status.ok
    assert measure_alpha(env, result).min() > 0.85


def test_thresholds_decide_the_status():
    algorithm, env = jb.MusIKTab(**SIZES), jb.envs.tabular(make_lock())
    state = algorithm.init(KEYS[1], env)
    for _ in range(algorithm.num_steps(env)):
        state = algorithm.step(state, env)
    strict = algorithm.replace(thresholds=jb.Thresholds(significant_evidence=1e6))
    assert algorithm.result(state, env).status.ok
    assert strict.result(state, env).status.code == jb.Code.STALLED
    with pytest.raises(ValueError, match="rollout_bonus must be a finite number of at least 0"):
        jb.Thresholds(rollout_bonus=-1)


@pytest.mark.slow
def test_the_authors_preset_solves_a_lock():
    options = {"num_states": 3, "samples": 600, "preset": "authors"}
    cover = jb.musik_comp(KEYS[1], make_lock(), **options)
    result = jb.psdp(KEYS[3], make_lock(), cover.cover, **options)
    assert cover.status.ok and result.status.ok
    assert measure_return(make_lock(), result) > 0.98


def test_a_custom_head_and_optimizer_are_used_and_divergence_is_reported():
    options = {"head": Linear(9), "training": jb.Training(optax.adam(0.03), 2, 16)}
    result = jb.musik(KEYS[1], make_lock(), **SIZES, **options, optimizer=optax.sgd(np.inf))
    assert (result.status.code, result.status.layer) == (jb.Code.DIVERGED, 1)


@pytest.mark.parametrize(
    ("preset", "hidden", "batch"), [("paper", 400, 8196), ("authors", 200, 4096)]
)
def test_presets_have_the_published_settings(preset, hidden, batch):
    for algorithm in (jb.MusIKComp, jb.PSDP):
        function_class = algorithm.create(make_lock(), **SIZES, preset=preset).function_class
        assert (function_class.head.hidden, function_class.training.batch_size) == (hidden, batch)
        assert (function_class.training.steps, function_class.proposals) == (128, False)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("algorithm", [jb.MusIK, jb.MusIKComp])
def test_init_and_step_give_identical_types(algorithm, x64):
    env = make_lock()
    learner = algorithm.create(env, **SIZES)
    with jax.enable_x64(x64):
        first = jax.eval_shape(learner.init, KEYS[1], env)
        assert jax.eval_shape(learner.step, first, env) == first


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"samples": 2}, ValueError, "samples must be at least 3, to try each action"),
        ({"samples": 1.5}, TypeError, "samples must be an int"),
        ({"decoder": Linear(4)}, ValueError, r"decoder must map .* \(3,\) logits"),
        ({"decoder": Linear}, TypeError, "decoder must be a flax.linen module instance"),
        ({"head": Linear(3)}, ValueError, r"head must map .*num_states \* num_actions"),
        ({"head": Linear(9), "proposals": True}, ValueError, "proposals cannot be used with"),
        ({"optimizer": optax.adam}, TypeError, "optimizer must be like"),
        ({"training": jb.Training(optax.adam(1.0), 0, 8)}, ValueError, "training.steps must be"),
        ({"preset": "authors"}, ValueError, "preset must be one of"),
        ({"thresholds": {}}, TypeError, "thresholds must be a jaxrl_bmdp.Thresholds"),
        ({"sample": 9}, TypeError, r"unknown options \['sample'\]"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        jb.musik(KEYS[1], make_lock(), **(SIZES | options))


@pytest.mark.parametrize("learner", [jb.musik_comp, run_tabular_musik])
def test_data_sets_that_exceed_the_memory_under_vmap_are_refused(learner):
    learn = jax.vmap(lambda key: learner(key, make_lock(), num_states=3, samples=100_000))
    with pytest.raises(ValueError, match="map over fewer than 100,000 inputs, or lower samples"):
        jax.eval_shape(learn, jax.random.split(KEYS[1], 100_000))


def test_the_tabular_variant_refuses_other_observations():
    with pytest.raises(ValueError, match="env must give one integer as obs"):
        jb.musik_tab(KEYS[1], make_lock(), **SIZES)
    with pytest.raises(ValueError, match="outside the declared range"):
        run_tabular_musik(KEYS[1], make_lock(), num_states=2, samples=50)
