import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxrl_bmdp as jb
from jaxrl_bmdp import cli, pomdp
from jaxrl_bmdp.pomdp.embed_to_control import validation
from jaxrl_bmdp.pomdp.embed_to_control.densities import estimate_densities
from jaxrl_bmdp.pomdp.embed_to_control.representation import Factors
from jaxrl_bmdp.pomdp.embed_to_control.tensors import compute_moment
from jaxrl_bmdp.pomdp.embed_to_control.windows import Windows, collect_episodes
from tests.pomdp import brute_force, environments

KEY = jax.random.key(0)
TIGER = {"num_states": 2, "num_observations": 2, "episodes": 5000}


class Recall(struct.PyTreeNode):
    """Emits a hidden bit through noise, and flips it at odd steps. The last action must name it.

    It follows the protocol alone, and its rewards are noisy and far from the unit scale.
    """

    scale: float = 1000.0
    horizon: int = struct.field(pytree_node=False, default=3)
    num_actions: int = struct.field(pytree_node=False, default=2)

    def _sample_observation(self, key, bit):
        return 50 + 10 * (bit + jax.random.normal(key, (2, 2)))

    def reset(self, key):
        bit_key, key = jax.random.split(key)
        bit = jax.random.bernoulli(bit_key).astype(int)
        return self._sample_observation(key, bit), (0 * bit, bit)

    def step(self, key, state, action):
        (layer, bit), (reward_key, key) = state, jax.random.split(key)
        is_correct = (layer == self.horizon - 1) & (action == bit)
        reward = self.scale * (is_correct - 2 + 0.1 * jax.random.normal(reward_key))
        return self._sample_observation(key, bit ^ layer % 2), (layer + 1, bit ^ layer % 2), reward


class TablePhi(nn.Module):
    rank: int = 2

    @nn.compact
    def __call__(self, state, action, layer):
        return (
            10 * self.param("logits", nn.initializers.normal(0.1), (3, 2, self.rank))[layer, state]
        )


class LinearEmission(nn.Module):
    outputs: int = 2

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(self.outputs)(obs.ravel())


NETWORKS = pomdp.Networks(phi=TablePhi(), emission=LinearEmission(), steps=100, batch_size=64)


def compute_soft_counts(key, basis, windows, weights):
    return compute_moment(basis.cells(windows), weights)


def learn_recall(env, networks=NETWORKS):
    sizes = {"num_states": 2, "episodes": 12_000, "num_components": 2}
    return jb.etc(KEY, env, **sizes, networks=networks, oracle=compute_soft_counts)


def run_steps(algorithm, env):
    states = [algorithm.init(KEY, env)]
    for _ in range(algorithm.num_steps(env)):
        states.append(algorithm.step(states[-1], env))
    return states


@pytest.fixture(scope="module")
def lock():
    """A lock of 7 secrets, which uniform play opens once in 16,384 episodes, and a run on it."""
    env, algorithm = pomdp.noisy_lock(KEY, horizon=7), pomdp.Etc(3, 3, episodes=6000)
    return env, algorithm, run_steps(algorithm, env)


def test_the_lock_is_solved(lock):
    env, algorithm, states = lock
    result = algorithm.result(states[-1], env)
    assert result.status.ok
    assert (result.episodes, result.history.episodes[-1]) == (13 * 448, 12 * 448)
    assert pomdp.value(env, result.policy) > 0.99
    assert pomdp.value(env, result.mixture) > 0.1
    assert 0.95 < result.value_bounds.lower < 1 < result.value_bounds.upper


def test_the_lock_is_not_solved_with_a_radius_of_zero(lock):
    env, algorithm, _ = lock
    result = jb.run(algorithm.replace(optimism=0.0), KEY, env)
    assert np.all(result.history.radius == 0)
    assert pomdp.value(env, result.policy) < 0.5
    assert not result.status.ok


@pytest.mark.parametrize("radius", ["calibrated", pytest.param("theorem", marks=pytest.mark.slow)])
def test_an_offset_of_the_rewards_only_shifts_the_values(radius):
    tiger = pomdp.tiger()
    first, second = (
        jb.etc(KEY, tiger.replace(rewards=tiger.rewards + offset), **TIGER, radius=radius)
        for offset in (0, 10_000)
    )
    jax.tree.map(np.testing.assert_array_equal, *((r.policy, r.mixture) for r in (first, second)))
    assert first.status.code == second.status.code
    np.testing.assert_allclose(second.model.rewards - 10_000, first.model.rewards, atol=0.01)
    assert abs(second.value_bounds.lower - 50_000 - first.value_bounds.lower) < 0.02


@pytest.mark.parametrize("penalty", [1e3, 1e9])
def test_an_avoidable_penalty_changes_neither_the_plan_nor_the_bounds(penalty):
    env, optimum = environments.make_penalized_chain(penalty), environments.PENALIZED_CHAIN_OPTIMUM
    result = jb.etc(KEY, env, **TIGER)
    assert pomdp.value(env, result.policy) == pytest.approx(optimum)
    assert optimum - 1 < result.value_bounds.lower < optimum < result.value_bounds.upper
    assert result.status.ok


def test_uniform_actions_replace_a_policy_that_was_measured_to_be_worse():
    env, algorithm = environments.make_penalized_chain(1), pomdp.Etc(2, 2, episodes=5000)
    state = algorithm.step(run_steps(algorithm, env)[-2], env.replace(rewards=-2 * env.rewards))
    result, uniform_value = algorithm.result(state, env), pomdp.value(env, jb.Uniform(3))
    assert result.status.code == jb.Code.CONTRADICTED
    assert pomdp.value(env, result.policy) == pytest.approx(float(uniform_value))
    assert result.value_bounds.lower < uniform_value < result.value_bounds.upper


@pytest.mark.parametrize("noise", [None, pytest.param(0.1, marks=pytest.mark.slow)])
def test_a_terminal_observation_is_not_confused_with_a_live_one(noise):
    env, optimum = environments.Auction(noise), environments.AUCTION_OPTIMUM
    sizes = {"num_observations": 2} if noise is None else {"num_components": 2}
    result = jb.etc(KEY, env, num_states=2, episodes=2000, **sizes)
    assert result.status.ok
    assert result.model.num_states == 3
    assert result.history.fitted_value[-1] == pytest.approx(optimum, abs=0.1)
    assert result.value_bounds.lower < optimum < result.value_bounds.upper
    assert jb.evaluate(KEY, env, result.policy, episodes=8).mean_return == optimum


def test_constant_rewards_are_reported_as_stalled(lock):
    env, algorithm, _ = lock
    result = jb.run(algorithm, KEY, env.replace(rewards=0 * env.rewards + 0.1))
    assert result.status.code == jb.Code.STALLED


def test_the_set_contains_the_true_model_and_finally_no_other_lock(lock):
    env, _, states = lock
    assert all(state.confidence.contains(env) for state in states[1:])
    last = states[-1].confidence
    assert not last.contains(env.replace(transitions=jnp.roll(env.transitions, 1, axis=1)))
    assert not last.contains(env.replace(rewards=env.rewards + 1))
    assert np.all(states[-1].history.optimistic_value > states[-1].history.fitted_value)


def test_fresh_episodes_that_contradict_the_model_are_reported(lock):
    env, algorithm, states = lock
    changed_env = env.replace(emissions=env.emissions[..., ::-1])
    assert algorithm.step(states[-2], changed_env).status.code == jb.Code.CONTRADICTED


def test_the_losses_of_the_set_are_those_of_the_paper(lock):
    env, _, states = lock
    confidence = states[-1].confidence
    compute_loss = jax.jit(pomdp.bellman_loss, static_argnames=("future", "past"))
    expected = compute_loss(env, 3, confidence.estimates.densities[3], future=1, past=1)
    assert confidence.losses(env).bellman[3] == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.slow
def test_a_known_reward_replaces_the_rewards_of_the_environment():
    env = pomdp.noisy_lock(KEY, horizon=4, num_actions=3)
    sizes = {"num_states": 3, "num_observations": 3, "episodes": 1500}
    result = jb.etc(KEY, env.replace(rewards=-env.rewards), **sizes, reward=lambda obs: obs == 2)
    assert result.status.ok
    assert pomdp.value(env, result.policy) > 0.99
    assert result.history.fitted_value[-1] == pytest.approx(1, abs=0.15)


def test_window_counts_estimate_the_true_densities():
    model = brute_force.make_random_model(0)
    windows = Windows(horizon=3, num_actions=2, num_symbols=2, future=1, past=1)

    @jax.jit
    def estimate_from_samples():
        indices = jnp.tile(jnp.arange(windows.count), 4000)
        data = collect_episodes(KEY, model, jb.Uniform(2), windows, indices)
        return estimate_densities(KEY, data, 4000, windows, None, None).densities[0]

    densities = estimate_from_samples()
    first, second = np.outer([1, 0], model.start), model.start @ model.transitions[0] / 2
    for layer, roll_in in enumerate([first, first, second]):
        expected = pomdp.window_density(model, layer, roll_in, future=1, past=1)
        np.testing.assert_allclose(densities[layer], expected, atol=0.035)


def test_the_representations_of_a_known_model_agree_with_its_filter():
    model = pomdp.overcomplete(horizon=4)
    observations, actions = np.array([0, 1, 1, 0]), np.array([1, 0, 1])
    identity = jnp.tile(jnp.eye(4), (5, 1, 1))
    factors = Factors(jnp.tile(model.transitions, (4, 1, 1, 1)), identity)
    representation = pomdp.Representation(model, factors, future=1)
    beliefs = np.asarray(model.filter(observations, actions)[0])
    transitions, emissions = np.asarray(model.transitions[0]), np.asarray(model.emissions[0])
    predictions = np.einsum("ns,ast,ato->nao", beliefs, transitions, emissions)
    expected = np.einsum("nx,nao->naxo", np.eye(2)[observations], predictions).reshape(4, -1)
    embeddings = jax.jit(representation.embed_history)(observations, actions)
    np.testing.assert_allclose(embeddings, expected, atol=1e-4)
    features = jax.jit(representation.compute_step_features)(observations, actions)
    expected = np.einsum("ns,nst->nt", beliefs[:-1], transitions[actions])
    np.testing.assert_allclose(features, expected, atol=1e-5)


def test_tiger_is_learned_from_a_file_at_the_command_line(tmp_path, capsys):
    tiger = pomdp.tiger()
    pomdp.write(path := tmp_path / "tiger.pomdp", tiger)
    saved = tmp_path / "run.jb"
    line = ["etc", str(path), "--horizon", "5", "--episodes", "5000", "--save", str(saved)]
    assert cli.main([*line, "--json"]) == 0
    report, result = json.loads(capsys.readouterr().out), jb.load(saved)
    assert report["value"] > 3.3
    assert report["value_bounds"]["lower"] < report["value"] < report["value_bounds"]["upper"]
    assert report["optimal_value"] == pytest.approx(3.609, abs=1e-3)
    assert pomdp.value(tiger, result.policy) == pytest.approx(report["value"])
    assert pomdp.plan(result.model).value == pytest.approx(3.6, abs=0.8)


def test_an_observation_out_of_range_is_refused():
    observations = np.zeros((4, 3, 1), np.int32)
    observations[3, 2] = 2
    episodes = jb.Trajectories(observations, np.zeros((4, 2), np.int32), np.zeros((4, 2)))
    status = validation.check_episodes(jb.Status.healthy(), episodes, 2)
    assert (status.code, status.layer) == (jb.Code.OUT_OF_RANGE, 2)


@pytest.mark.slow
def test_too_short_a_future_is_reported():
    sizes = {"num_states": 4, "num_observations": 2, "episodes": 5000}
    result = jb.etc(KEY, pomdp.overcomplete(), **sizes, future=0, radius="theorem")
    assert result.status.code == jb.Code.WINDOW_TOO_SHORT
    assert np.all(result.history.radius > result.history.loss)


def test_real_observations_with_a_users_environment_networks_and_oracle(tmp_path):
    jb.save(tmp_path / "result.jb", learn_recall(Recall()))
    result = jb.load(tmp_path / "result.jb", like=NETWORKS)
    assert result.status.ok
    # Three observations name the bit 95.8% of the time, and the last alone 84.1%.
    assert jb.evaluate(KEY, Recall(), result.policy, episodes=8000).mean_return > -6000 + 930
    episodes = jb.rollout(KEY, result.model, result.mixture, episodes=200)
    assert episodes.observations.shape[2:] == (2, 2)
    embed_histories = jax.jit(jax.vmap(result.representation.embed_history))
    embeddings = np.asarray(embed_histories(episodes.observations, episodes.actions))[:, 0]
    bits = np.asarray(episodes.observations[:, 0].mean((1, 2)) > 55)
    predictions = embeddings @ np.linalg.lstsq(embeddings, bits.astype(np.float32))[0]
    assert np.mean((predictions > 0.5) == bits) > 0.9


@pytest.mark.parametrize(
    ("networks", "message"),
    [
        (pomdp.Networks(phi=TablePhi(3)), "networks.phi must return 2 logits"),
        (pomdp.Networks(emission=LinearEmission(3)), r"networks.emission .*\[num_components\]"),
    ],
)
def test_a_module_with_the_wrong_output_size_is_refused(networks, message):
    with pytest.raises(ValueError, match=message):
        learn_recall(Recall(), networks)


def test_an_oracle_that_reads_a_changed_global_is_traced_again(monkeypatch):
    learn_recall(Recall())
    monkeypatch.setitem(globals(), "compute_moment", lambda *_: jnp.zeros(1))
    with pytest.raises(ValueError, match="oracle must return"):
        learn_recall(Recall())


def test_the_fitted_model_has_the_discount_of_a_users_environment():
    class DiscountedRecall(Recall):
        discount: float = 0.5

    env, algorithm = DiscountedRecall(), pomdp.Etc(2, 3, episodes=24)
    assert jax.eval_shape(lambda: algorithm.init(KEY, env)).representation.model.discount == 0.5


def test_rewards_that_are_not_finite_are_refused():
    with pytest.raises(ValueError, match="NaN or infinite"):
        learn_recall(Recall(scale=np.nan))


@pytest.mark.parametrize("oracle", [None, pomdp.KernelEmbedding(), pomdp.Adversarial()])
def test_init_and_step_return_the_same_types_in_64_bit_mode(oracle):
    with jax.enable_x64(True):
        env = pomdp.noisy_lock(KEY, horizon=2, num_actions=2, plane=oracle is not None)
        algorithm = pomdp.Etc(3, 3, episodes=64, oracle=oracle)
        before = jax.eval_shape(algorithm.init, KEY, env)
        assert jax.eval_shape(algorithm.step, before, env) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"future": 9}, r"5 x 3\^11 x 2\^12 = 3,627,970,560 window cells.*lower future"),
        ({"past": 10**12}, "window cells"),
        ({"past": 0}, "past must be at least 1"),
        ({"episodes": 100}, "every window once takes 135"),
        ({"episodes": 10**9}, "lower episodes"),
        ({"num_states": 10**4}, "the limit is 128"),
        ({"num_observations": None}, "num_observations is needed"),
        ({"num_components": 3}, "num_components is for real observations"),
        ({"oracle": "kde"}, "oracle must be"),
        ({"radius": "wide"}, "radius must be"),
        ({"radius": -1.0}, "radius must be"),
        ({"optimism": -1}, "optimism must be"),
        ({"reward": lambda obs: jnp.zeros(2)}, "reward must return a scalar"),
        ({"networks": pomdp.Networks()}, "networks is for real observations"),
    ],
)
def test_bad_settings_are_refused_before_running(change, message):
    with pytest.raises(ValueError, match=message):
        jb.etc(KEY, pomdp.tiger(), **TIGER | change)
