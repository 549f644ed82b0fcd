"""`solve` on noisy observations. The variants are leaves, so they share compiled programs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxrl_bmdp as jb

HORIZON, STATES, ACTIONS, BITS = 5, 3, 4, 8
KEY, EVALUATION_KEY = jax.random.key(1), jax.random.key(2)
LOCK = jb.envs.comb_lock(jax.random.key(0), horizon=HORIZON, num_actions=ACTIONS)
CLEAN_OBSERVATIONS = np.eye(STATES, STATES + BITS)


class NoisyEmission(struct.PyTreeNode):
    """A one-hot state and persistent distractor bits, with noise, scaled and shifted."""

    signed: float = 0.0
    bits: float = 0.0
    signal: float = 1.0
    scale: float = 1.0
    shift: float = 0.0
    rotation: float = 0.0
    nan_layer: float = np.inf

    def init(self, key):
        return jax.random.bernoulli(key, shape=(BITS,))

    def emit(self, key, memory, state, layer):
        draws = jax.random.normal(key, (STATES + BITS + 1,), jnp.float32)
        amplitude = self.signal * jnp.where(draws[0] * self.signed < 0, -1, 1)
        clean = jnp.concatenate([amplitude * (jnp.arange(STATES) == state), self.bits * memory])
        obs = jnp.roll(clean, jnp.int32(self.rotation * layer)) + 0.1 * draws[1:]
        obs = jnp.where(layer == self.nan_layer, jnp.nan, obs * self.scale + self.shift)
        return obs.astype(jnp.float32), memory


def make_env(model=LOCK.model, **emission):
    return LOCK.replace(model=model, emission=NoisyEmission(**emission))


def compute_value_ratio(env, policy):
    return jb.evaluate(EVALUATION_KEY, env, policy).mean_return / jb.analysis.optimal_value(env)


def assert_solved(env, episodes=800, **options):
    solution = jb.solve(KEY, env, episodes=episodes, **options)
    assert solution.status.ok, solution.status.message
    assert solution.episodes <= episodes
    assert compute_value_ratio(env, solution.policy) >= 0.98
    return solution


@pytest.fixture(scope="module")
def solution():
    return assert_solved(make_env(), 2000, num_states=STATES)


@pytest.fixture(scope="module")
def states():
    """The state after each stage of a run."""
    algorithm, env = jb.Solve(episodes=2000), make_env()
    states = [algorithm.step(algorithm.init(KEY, env), env)]
    while not algorithm.is_finished(states[-1]):
        states.append(algorithm.step(states[-1], env))
    return states


def test_the_last_stage_only_plays_the_returned_policy(states):
    before, after = states[-2:]
    assert after.returns.count == after.episodes - before.episodes >= 128
    jax.tree.map(np.testing.assert_array_equal, before.tables, after.tables)


def test_a_step_leaves_its_input_unchanged_and_usable(states):
    again = jb.Solve(episodes=2000).step(states[2], make_env())
    jax.tree.map(np.testing.assert_array_equal, again.tables, states[3].tables)


def test_a_run_that_is_stopped_early_is_not_ok(states):
    assert jb.Solve(episodes=2000).result(states[2], make_env()).status.code == jb.Code.UNCERTAIN


def test_fits_back_off_from_the_latest_discovery(states):
    discovery = 0
    for state in states[:-1]:
        schedule = state.schedule
        if schedule.code_gain > 0 or state.tables.encoder.code_count == 1:
            discovery = state.episodes
        if schedule.code_gain >= 0 and not schedule.is_confirming:
            assert schedule.next_fit - state.episodes == state.episodes - discovery
    assert 0 < discovery < states[-1].episodes / 2


def test_a_confirming_fit_that_gains_no_code_is_discarded(states):
    before, after = states[-3:-1]
    assert before.schedule.is_confirming and after.schedule.code_gain == 0
    jax.tree.map(np.testing.assert_array_equal, before.tables.encoder, after.tables.encoder)


def test_metrics_can_be_traced(states):
    metrics = jax.eval_shape(jb.Solve().metrics, states[-1])
    assert {name: value.shape for name, value in metrics.items()} == dict.fromkeys(
        ("codes", "edges", "log_loss", "chance", "lower", "upper", "optimum", "regret"), ()
    )


@pytest.mark.parametrize(
    "emission", [{"scale": 1e3}, {"scale": 1e-3}, {"shift": 100.0}, {"bits": 2.0}], ids=str
)
def test_units_and_distractors_give_rise_to_no_code(emission):
    solution = assert_solved(make_env(**emission), gradients=False)
    assert solution.policy.encoder.code_count == STATES


def test_emissions_may_differ_by_layer():
    assert_solved(make_env(rotation=2.0), 2000)


def test_only_the_network_separates_states_with_equal_means():
    env = make_env(signed=1.0, bits=1.0)
    assert assert_solved(env, 6000).policy.encoder.is_trained
    assert compute_value_ratio(env, jb.solve(KEY, env, episodes=6000, gradients=False).policy) < 0.9


def test_a_layer_that_ignores_the_action_is_no_failure():
    model = LOCK.model.replace(
        transitions=LOCK.model.transitions.at[2, :2].set(LOCK.model.start),
        rewards=LOCK.model.rewards.at[2].set(0),
    )
    diagnostics = assert_solved(make_env(model)).diagnostics
    gain = np.asarray(diagnostics.chance - diagnostics.log_loss)
    assert gain[2] < 0.02 and np.delete(gain, 2).min() > 0.1


def test_without_a_reward_new_codes_are_not_certified_at_once():
    env, algorithm = make_env(LOCK.model.replace(rewards=0 * LOCK.model.rewards)), jb.Solve()
    state = algorithm.init(KEY, env)
    while not state.schedule.outcome.ok or not state.step:
        state = algorithm.step(state, env)
    assert state.episodes >= 2 * state.schedule.last_discovery > 0


def test_pure_noise_is_reported():
    assert jb.solve(KEY, make_env(signal=0.0), episodes=600).status.code == jb.Code.STALLED


def test_nan_is_refused_with_its_layer():
    with pytest.raises(ValueError, match=r"layer 2: .*NaN"):
        jb.solve(KEY, make_env(nan_layer=2.0))


def test_too_few_states_are_reported():
    solution = jb.solve(KEY, make_env(), num_states=1)
    assert (solution.status.code, solution.status.layer) == (jb.Code.TOO_FEW_STATES, 0)
    assert solution.episodes < 10_000


class ConstantObjective:
    def init(self, key, num_features, num_labels):
        return ()

    def compute_loss(self, params, batch):
        return 0 * batch.earlier.sum()


@pytest.mark.slow
def test_a_users_objective_trains_a_users_decoder():
    class ActionFromLater(ConstantObjective):
        def init(self, key, num_features, num_labels):
            return jax.random.normal(key, (HORIZON, num_features, num_labels), jnp.float32)

        def compute_loss(self, params, batch):
            probabilities = jax.nn.softmax(params[batch.layers])
            likelihoods = (batch.later[..., None] * probabilities).sum(1)
            return -jnp.log(likelihoods[jnp.arange(len(likelihoods)), batch.labels]).mean()

    def measure_state_information(objective):
        options = {"episodes": 800, "decoder": nn.Dense(2), "objective": objective}
        encoder = jb.solve(KEY, make_env(bits=2.0), **options).policy.encoder
        weights = np.abs(np.diff(encoder.variables["params"]["kernel"])).ravel()
        return weights[:STATES].max() / weights[STATES:].max()

    assert measure_state_information(ActionFromLater()) > 2
    assert measure_state_information(ConstantObjective()) < 2


def test_the_cover_the_codes_and_the_model_match_the_truth(solution):
    env = make_env()
    assert solution.diagnostics.codes.tolist() == [2, 3, 3, 3, 3]
    assert jb.analysis.cover_quality(EVALUATION_KEY, env, solution.cover).alpha.min() > 0.85
    table = jb.analysis.confusion(EVALUATION_KEY, env, solution.cover, solution.decode, layer=2)
    assert jb.analysis.decoder_accuracy(table) > 0.999
    codes, next_codes = (np.asarray(solution.decode(t, CLEAN_OBSERVATIONS)) for t in (2, 3))
    learned = np.asarray(solution.model.transitions)[2][codes][..., next_codes]
    np.testing.assert_allclose(learned, LOCK.model.transitions[2], atol=0.15)
    assert solution.examples[3, next_codes, :, :STATES].argmax(-1).T.tolist() == [[0, 1, 2]] * 4


def test_features_identify_the_state_in_every_layer(solution):
    observations = jb.rollout(KEY, make_env(), jb.Uniform(ACTIONS), episodes=50).observations
    expected = solution.encode(CLEAN_OBSERVATIONS)[observations[..., :STATES].argmax(-1)]
    np.testing.assert_allclose(solution.encode(observations), expected, atol=1e-3)
    assert len(np.unique(expected.argmax(-1))) == STATES


@pytest.mark.parametrize("form", ["function", "array"])
def test_planning_for_a_new_reward(solution, form):
    # Rewarded for leaving the good states in the third step, and charged 2 for each step.
    def reward(layer, obs, action, next_obs):
        return ((layer == 2) & (obs[2] < 0.5) & (next_obs[2] > 0.5)) - 2.0

    if form == "array":
        leaving = solution.model.transitions[2, ..., solution.decode(3, CLEAN_OBSERVATIONS[2])]
        leaving = leaving.at[solution.decode(2, CLEAN_OBSERVATIONS[2])].set(0)
        reward = jnp.full((HORIZON, STATES, ACTIONS), -2.0).at[2].add(leaving)
    seen = jb.rollout(EVALUATION_KEY, make_env(), solution.plan(reward), episodes=100).observations
    assert (seen[:, 2, 2] < 0.5).all() and (seen[:, 3, 2] > 0.5).all()


def test_a_warm_start_keeps_what_was_learned_and_counts_only_new_episodes(solution):
    continued = assert_solved(make_env(), 128, warm_start=solution)
    assert 0 < continued.counts.starts.sum() - solution.counts.starts.sum() < continued.episodes
    assert not jb.solve(KEY, make_env(), episodes=128).status.ok


def test_a_warm_start_from_another_environment_is_relearned(solution):
    transitions, rewards = (
        np.roll(each, 1, 2) for each in (LOCK.model.transitions, LOCK.model.rewards)
    )
    env = make_env(LOCK.model.replace(transitions=transitions, rewards=rewards))
    env = jax.device_put(env.replace(reward_chance=np.roll(LOCK.reward_chance, 1, 2)))
    assert_solved(env, 4000, warm_start=solution)
    short = jb.solve(KEY, env, episodes=128, warm_start=solution)
    value = jb.evaluate(EVALUATION_KEY, env, short.policy).mean_return
    assert not short.status.ok and short.value_bounds.lower <= value <= short.value_bounds.upper


def test_logged_episodes_with_distractors_suffice():
    env = make_env(bits=2.0)
    logged = jb.rollout(KEY, env, jb.Uniform(ACTIONS), episodes=8192)
    solution = jb.solve_offline(KEY, logged, num_actions=ACTIONS)
    assert solution.episodes == 0
    assert compute_value_ratio(env, solution.policy) >= 0.98


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: jb.solve(KEY, make_env(), num_states=0), "num_states must be at least 1"),
        (lambda s: jb.solve(KEY, make_env(), episodes=3), "episodes=3 is too few"),
        (lambda s: jb.solve(KEY, make_env(), proposals=False, gradients=False), "leave gradients"),
        (lambda s: jb.solve(KEY, LOCK, warm_start=s), r"observation shape \(11,\), but"),
        (lambda s: s.decode(6, np.zeros(11)), "layer must be from 0 to 5"),
        (lambda s: s.encode(np.zeros(4)), "obs must end in the shape"),
        (lambda s: s.plan(np.zeros(3)), "reward must be a function or have shape"),
        (lambda s: s.plan(lambda *_: jnp.zeros(2)), "reward must return a scalar"),
        (lambda s: s.cover.policy(5, 0), "layer must be from 0 to 4"),
    ],
)
def test_bad_input_names_the_argument(solution, call, message):
    with pytest.raises(ValueError, match=message):
        call(solution)
