"""The low-rank model class of Algorithm 1, whose networks are fitted by maximum likelihood."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp._utils.trees import make_stacked_zeros
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.core.training import Training, train_parameters
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.em import Posterior, run_forward_backward
from jaxrl_bmdp.pomdp.embed_to_control.dataset import REWARD_BIN_COUNT, Dataset
from jaxrl_bmdp.pomdp.embed_to_control.networks import NetworkDensities, Networks
from jaxrl_bmdp.pomdp.embed_to_control.representation import Factors, Representation
from jaxrl_bmdp.pomdp.embed_to_control.search import SearchSpace
from jaxrl_bmdp.pomdp.embed_to_control.shrinkage import estimate_rewards
from jaxrl_bmdp.pomdp.embed_to_control.windows import Windows
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.probability import TINY, einsum
from jaxrl_bmdp.pomdp.termination import (
    append_end_entry,
    append_end_state,
    compute_end_probabilities,
    get_live_mask,
)
from jaxrl_bmdp.representation.networks import Scaler, make_initializer

_REFERENCE_EPISODES = 1024
_SAMPLES_PER_STATE = 256
_PSEUDOCOUNT = 0.1
_REWARD_PASSES = 2
# A round also trains from a second start: random parameters up to the first number of episodes,
# and up to the second, a convex combination of them and the fit, which desaturates the softmaxes.
_FRESH_START_EPISODES, _MAX_RESTART_EPISODES = 2048, 65_536
_PERTURBATION_WEIGHT = 0.5
# The search's step on a network's parameter, relative to its step on a logit.
_OFFSET_SCALE = 0.05


@stored("pomdp.etc.low_rank_fit")
class LowRankFit(struct.PyTreeNode):
    """The parameters of the networks, and the tables of rewards.

    Attributes:
        dynamics: The logits of the first factor, and the variables of φ and ψ.
        reward_bins: `[H, A, S, B]` the histograms by which rewards are evidence about the state.
        rewards: `[H, A, S]` their means.
        score: The log likelihood, which is -inf before any data.
    """

    dynamics: PyTree
    basis: NetworkDensities
    reward_bins: Array
    rewards: Array
    score: Array


class LowRankClass(struct.PyTreeNode):
    """The models of rank `rank` that `networks` can represent, with an end state if `can_end`."""

    networks: Networks
    windows: Windows
    rank: int = struct.field(pytree_node=False)
    spec: jax.ShapeDtypeStruct = struct.field(pytree_node=False)
    discount: float = struct.field(pytree_node=False)
    can_end: bool = struct.field(pytree_node=False)

    def make_empty_fit(self) -> LowRankFit:
        """Zeros. The first call of `refit` replaces them."""
        zeros = make_stacked_zeros(jax.eval_shape(self._init_fit, jax.random.key(0)))
        return zeros.replace(score=jnp.full((), -jnp.inf, float))

    def _init_fit(self, key: Array) -> LowRankFit:
        """Randomly initialised networks."""
        phi, psi, emission = self.networks.get_modules(self.windows, self.rank)
        keys, zero = [make_philox_key(key, stream) for stream in range(3)], jnp.zeros((), jnp.int32)
        dynamics = {
            "start": jnp.zeros(self.rank),
            "phi": phi.init(keys[0], zero, zero, zero),
            "psi": psi.init(keys[1], zero, zero),
        }
        rows = self.windows.horizon, self.windows.num_actions, self.windows.num_symbols
        samples = jnp.zeros((rows[2], _SAMPLES_PER_STATE, *self.spec.shape), jnp.float32)
        basis = NetworkDensities(
            means=samples[:, 0],
            scales=samples[:, 0],
            module=emission,
            variables=make_initializer(emission, self.spec)(keys[2]),
            scaler=Scaler(samples[0, 0], jnp.ones((), jnp.float32)),
            log_normalisers=jnp.zeros(rows[2], jnp.float32),
            samples=samples,
        )
        bin_count = REWARD_BIN_COUNT * (1 + self.can_end)
        reward_bins = jnp.full((*rows, bin_count), 1 / bin_count, float)
        return LowRankFit(dynamics, basis, reward_bins, jnp.zeros(rows), jnp.zeros(()))

    def _compute_dynamics(self, dynamics: PyTree) -> tuple[Array, Array, Factors]:
        """The `[S]` start distribution, the `[H, A, S, S]` transitions, and their factors."""
        windows, (phi, psi, _) = self.windows, self.networks.get_modules(self.windows, self.rank)

        def tabulate_module(name: str, module: Any, size: int, shape: tuple[int, ...]) -> Array:
            inputs = jnp.indices(shape, jnp.int32).reshape(len(shape), -1)[::-1]
            logits = jax.vmap(lambda *inputs: module.apply(dynamics[name], *inputs))(*inputs)
            if logits.shape[1:] != (size,):
                raise ValueError(
                    f"networks.{name} must return {size} logits, but returned shape "
                    f"{logits.shape[1:]}; change the size of its last layer"
                )
            return jax.nn.softmax(logits.astype(float)).reshape(*shape, size)

        state_count = windows.num_symbols
        factors = Factors(
            tabulate_module(
                "phi", phi, self.rank, (windows.horizon, windows.num_actions, state_count)
            ),
            tabulate_module("psi", psi, state_count, (windows.horizon + 1, self.rank)),
        )
        start = einsum("q,qs->s", jax.nn.softmax(dynamics["start"]), factors.psi[0])
        return start, einsum("hasq,hqt->hast", factors.phi, factors.psi[1:]), factors

    def get_representation(self, fit: LowRankFit) -> Representation:
        """The model of `fit`, whose symbols are its latent states."""
        start, transitions, factors = self._compute_dynamics(fit.dynamics)
        identity, windows = jnp.eye(len(start)), self.windows
        emissions = jnp.tile(identity, (1, windows.num_actions, 1, 1))
        tables = start, transitions, emissions, identity, fit.rewards
        model = Model(*tables, fit.basis, windows.horizon, self.discount)
        if self.can_end:
            ending = compute_end_probabilities(fit.reward_bins)
            model = append_end_state(model, ending)
            factors = Factors(append_end_entry(factors.phi, ending), append_end_entry(factors.psi))
        return Representation(model, factors, windows.future)

    def make_search_space(self, fit: LowRankFit, fitted: Model) -> SearchSpace:
        """Offsets on the parameters of φ and ψ. The emission densities stay fixed."""

        def build_model(offsets: PyTree, step_size: Array) -> tuple[Model, Array | None]:
            dynamics = optax.tree.add_scale(fit.dynamics, _OFFSET_SCALE * step_size, offsets)
            shifted = self.get_representation(fit.replace(dynamics=dynamics))
            start, transitions = shifted.model.start, shifted.model.transitions
            return fitted.replace(start=start, transitions=transitions), shifted.psi

        return SearchSpace(fitted, optax.tree.zeros_like(fit.dynamics), build_model)

    def refit(self, key: Array, fit: LowRankFit, dataset: Dataset) -> LowRankFit:
        """Continues training `fit`, and replaces it if a new start reaches a higher likelihood."""
        rows = jax.random.randint(make_philox_key(key), (_REFERENCE_EPISODES,), 0, dataset.size)
        reference = dataset.episodes.observations[rows].reshape(-1, *self.spec.shape)
        if self.can_end:
            is_live = get_live_mask(dataset.episodes)[rows].ravel()
            reference = jax.random.choice(
                make_philox_key(key, 1), reference, is_live.shape, p=1.0 * is_live
            )
        is_trained = fit.score > -jnp.inf
        scaler = optax.tree.where(is_trained, fit.basis.scaler, Scaler.fit(reference))

        finite_fit = fit.replace(score=jnp.zeros(()))
        restart_weight = jnp.where(dataset.size <= _FRESH_START_EPISODES, 1, _PERTURBATION_WEIGHT)

        def train_candidate(index: Array, best: LowRankFit) -> LowRankFit:
            init_key, training_key, sample_key = derive_keys(key, index + 1, (3,))
            weight = jnp.where(is_trained, index * restart_weight, 1).astype(jnp.float32)
            start = optax.incremental_update(self._init_fit(init_key), finite_fit, weight)
            start = start.replace(basis=start.basis.replace(scaler=scaler))
            trained = self._train_networks(training_key, start, dataset)
            basis = _normalise_densities(sample_key, trained.basis, reference)
            trained = self._fit_rewards(trained.replace(basis=basis), dataset)
            return optax.tree.where((index == 0) | (trained.score > best.score), trained, best)

        restart_count = jnp.where(dataset.size <= _MAX_RESTART_EPISODES, 1, 0)
        return jax.lax.fori_loop(0, 1 + restart_count, train_candidate, fit)

    def _train_networks(self, key: Array, fit: LowRankFit, dataset: Dataset) -> LowRankFit:
        """Gradient ascent on the log likelihood, whose gradient is that of the EM objective."""

        def compute_loss(parameters: tuple[PyTree, PyTree], batch: Trajectories) -> Array:
            start, transitions, factors = self._compute_dynamics(parameters[0])
            basis = fit.basis.replace(variables=parameters[1])
            log_densities = basis.log_densities(batch.observations.swapaxes(0, 1))
            is_live = get_live_mask(batch).T[..., None]
            log_densities -= jnp.log(jnp.exp(log_densities).mean((0, 1), where=is_live) + TINY)
            frozen = jax.lax.stop_gradient((start, transitions, log_densities))
            posterior = _infer_states(*frozen, fit, dataset, batch)
            objective = (posterior.transition_counts * jnp.log(transitions + TINY)).sum()
            objective += (posterior.states[0] * jnp.log(start + TINY)).sum()
            objective += (is_live * posterior.states * log_densities).sum()
            log_prior = _PSEUDOCOUNT / self.rank * jnp.log(factors.phi + TINY).sum()
            return -objective / len(batch.actions) - log_prior / dataset.size

        networks = self.networks
        training = Training(networks.get_optimizer(), networks.steps, networks.batch_size)
        parameters = fit.dynamics, fit.basis.variables
        dynamics, variables = train_parameters(
            key, compute_loss, parameters, dataset.episodes, training, rows=dataset.size
        )
        return fit.replace(dynamics=dynamics, basis=fit.basis.replace(variables=variables))

    def _fit_rewards(self, fit: LowRankFit, dataset: Dataset) -> LowRankFit:
        """EM steps on the reward tables, over all the data. They also compute the score."""
        start, transitions, _ = self._compute_dynamics(fit.dynamics)
        layers = jnp.arange(self.windows.horizon)[:, None]

        def update_rewards(_: Array, fit: LowRankFit) -> LowRankFit:
            def count_batch(batch: Trajectories, is_live: Array) -> tuple[Array, ...]:
                log_densities = fit.basis.log_densities(batch.observations.swapaxes(0, 1))
                posterior = _infer_states(start, transitions, log_densities, fit, dataset, batch)
                states, actions = (posterior.states * is_live[..., None])[:-1], batch.actions.T
                bin_index = layers, actions, dataset.compute_reward_bins(batch).T
                rewards = states * batch.rewards.T[..., None]
                return (
                    scatter_add(jnp.zeros_like(fit.reward_bins.mT), bin_index, states).mT,
                    scatter_add(jnp.zeros_like(fit.rewards), (layers, actions), rewards),
                    (is_live[0] * posterior.log_likelihoods).sum(),
                )

            *counts, score = dataset.sum_batches(count_batch, dataset.batch_count)
            reward_bins, rewards, _ = estimate_rewards(*counts)
            return fit.replace(reward_bins=reward_bins, rewards=rewards, score=score)

        return jax.lax.fori_loop(0, _REWARD_PASSES, update_rewards, fit)


def _infer_states(
    start: Array,
    transitions: Array,
    log_densities: Array,
    fit: LowRankFit,
    dataset: Dataset,
    batch: Trajectories,
) -> Posterior:
    """Forward-backward, with the `[H + 1, N, S]` `log_densities` and the rewards as evidence."""
    actions, bins = batch.actions.T, dataset.compute_reward_bins(batch).T
    by_reward = fit.reward_bins.mT[jnp.arange(len(actions))[:, None], actions, bins]
    by_reward = jnp.pad(by_reward, ((0, 1), (0, 0), (0, 0)), constant_values=1)
    is_live = get_live_mask(batch).T
    likelihoods = jnp.where(is_live[..., None], jnp.exp(log_densities) * by_reward, 1)
    return run_forward_backward(start, transitions, actions, likelihoods, is_live[1:])


def _normalise_densities(key: Array, basis: NetworkDensities, reference: Array) -> NetworkDensities:
    """Normalises each density over the `reference` observations, and resamples them from it."""
    log_densities = basis.log_densities(reference.reshape(len(reference), -1))
    cumulative = jnp.cumsum(jnp.exp(log_densities).T + TINY, axis=1) / len(reference)
    totals = cumulative[:, -1]
    quantiles = jax.random.uniform(make_philox_key(key), basis.samples.shape[:2]) * totals[:, None]
    samples = reference[jax.vmap(jnp.searchsorted)(cumulative, quantiles)]
    return basis.replace(
        means=samples.mean(1),
        scales=samples.std(1),
        log_normalisers=basis.log_normalisers + jnp.log(totals),
        samples=samples,
    )
