"""Forward-backward, and the E step of expectation maximization (EM), on whole episodes.

There are N episodes of H actions, S states, A actions, O symbols and B reward bins. A table whose
leading size L is H has one entry for each step, and one whose L is 1 is shared by all steps.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.scatter import scatter_add
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.probability import TINY, einsum

# The ratio of a state of probability zero is unbounded, and would overflow.
_MAX_RATIO = 1e15

type _Triple = tuple[Array, Array, Array]


class Posterior(struct.PyTreeNode):
    """The result of `run_forward_backward`.

    Attributes:
        log_likelihoods: `[N]`, given the actions.
        priors: `[H + 1, N, S]` the distribution of each state, given the earlier steps.
        ratios: `[H + 1, N, S]` the distribution given the whole episode, divided by `priors`.
        transition_counts: `[H, A, S, S]` the expected counts, over the weighted episodes.
    """

    log_likelihoods: Array
    priors: Array
    ratios: Array
    transition_counts: Array

    @property
    def states(self) -> Array:
        """`[H + 1, N, S]` the distribution of each state, given the whole episode."""
        return self.priors * self.ratios


def run_forward_backward(
    start: Array, transitions: Array, actions: Array, likelihoods: Array, weights: ArrayLike = 1.0
) -> Posterior:
    """Infers the states of N episodes. Evidence of probability zero is ignored.

    Args:
        start: `[S]`.
        transitions: `[L, A, S, S]`.
        actions: `[H, N]`.
        likelihoods: `[H + 1, N, S]` the probability or density of each step's evidence.
        weights: `[H, N]` or `[N]` the weight of each step in `transition_counts`.
    """
    transitions, layers = jnp.asarray(transitions), jnp.arange(len(actions))
    layers = jnp.minimum(layers, len(transitions) - 1)
    action_masks = jax.nn.one_hot(actions, transitions.shape[1], dtype=likelihoods.dtype)[..., None]

    def condition_belief(prior: Array, likelihood: Array) -> tuple[Array, Array]:
        total = (prior * likelihood).sum(-1, keepdims=True)
        return jnp.where(total > TINY, likelihood / (total + TINY), 1), total[:, 0] + TINY

    def step_forward(prior: Array, inputs: _Triple) -> tuple[Array, _Triple]:
        layer, mask, likelihood = inputs
        factor, total = condition_belief(prior, likelihood)
        next_prior = einsum("nas,ast->nt", mask * (prior * factor)[:, None], transitions[layer])
        return next_prior, (prior, factor, total)

    def step_backward(ratio: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        layer, mask, belief, factor = inputs
        counts = einsum("nas,nt->ast", mask * belief[:, None], ratio) * transitions[layer]
        expected_ratio = einsum("nat,ast->ns", mask * ratio[:, None], transitions[layer])
        ratio = jnp.minimum(factor * expected_ratio, _MAX_RATIO)
        return ratio, (ratio, counts)

    first_prior = jnp.broadcast_to(jnp.asarray(start, likelihoods.dtype), likelihoods.shape[1:])
    last_prior, filtered = jax.lax.scan(
        step_forward, first_prior, (layers, action_masks, likelihoods[:-1])
    )
    priors, factors, totals = filtered
    last_ratio, last_total = condition_belief(last_prior, likelihoods[-1])
    beliefs = priors * factors * jnp.asarray(weights)[..., None]
    ratios, counts = jax.lax.scan(
        step_backward, last_ratio, (layers, action_masks, beliefs, factors), reverse=True
    )[1]
    return Posterior(
        log_likelihoods=jnp.log(totals).sum(0) + jnp.log(last_total),
        priors=jnp.concatenate([priors, last_prior[None]]),
        ratios=jnp.concatenate([ratios, last_ratio[None]]),
        transition_counts=counts,
    )


class SymbolBatch(struct.PyTreeNode):
    """N episodes with integer observations, with the step along the first axis.

    Attributes:
        symbols: `[H + 1, N]`.
        actions, rewards: `[H, N]`.
        reward_bins: `[H, N]`, by which rewards are evidence about the state. With B = 1 and zeros
            here, they are not.
        is_live: `[H + 1, N]` whether a state is observed, and not at or after the episode's end.
    """

    symbols: Array
    actions: Array
    rewards: Array
    reward_bins: Array
    is_live: Array


@stored("pomdp.em.tables")
class Tables(struct.PyTreeNode):
    """A model's probabilities, or the expected counts from which they are estimated.

    Attributes:
        start: `[S]`.
        transitions: `[L, A, S, S]`.
        first_emissions: `[S, O]`.
        emissions: `[L, A, S, O]`, given the action and the next state.
        reward_bins: `[L, A, S, B]`.
        rewards: `[L, A, S]` the mean reward, or among counts the sum of the rewards.
    """

    start: Array
    transitions: Array
    first_emissions: Array
    emissions: Array
    reward_bins: Array
    rewards: Array

    def to_model(self, horizon: int) -> Model:
        """The POMDP with these probabilities."""
        tables = self.start, self.transitions, self.emissions, self.first_emissions, self.rewards
        return Model(*tables, basis=None, horizon=horizon)


def _index_steps(table: Array, actions: Array) -> tuple[Array, Array]:
    return jnp.minimum(jnp.arange(len(actions)), len(table) - 1)[:, None], actions


def infer_states(tables: Tables, batch: SymbolBatch) -> Posterior:
    """Runs forward-backward, with the symbols and the reward bins as evidence."""

    def get_likelihoods(table: Array, outcomes: Array) -> Array:
        return jnp.asarray(table).mT[*_index_steps(table, batch.actions), outcomes]

    first = jnp.asarray(tables.first_emissions).T[batch.symbols[:1]]
    by_symbol = jnp.concatenate([first, get_likelihoods(tables.emissions, batch.symbols[1:])])
    by_reward = get_likelihoods(tables.reward_bins, batch.reward_bins)
    likelihoods = by_symbol * jnp.concatenate([by_reward, jnp.ones_like(first)])
    likelihoods = jnp.where(batch.is_live[..., None], likelihoods, 1)
    return run_forward_backward(
        tables.start, tables.transitions, batch.actions, likelihoods, batch.is_live[1:]
    )


def compute_expected_counts(tables: Tables, batch: SymbolBatch) -> tuple[Tables, Posterior]:
    """The E step. The counts have the shapes of `tables`, and add up over batches."""
    posterior = infer_states(tables, batch)
    states = posterior.states * batch.is_live[..., None]

    def count_outcomes(table: Array, outcomes: Array, states: Array) -> Array:
        index = *_index_steps(table, batch.actions), outcomes
        return scatter_add(jnp.zeros_like(table.mT), index, states).mT

    transitions, first = posterior.transition_counts, jnp.zeros_like(tables.first_emissions.T)
    reward_index = _index_steps(tables.rewards, batch.actions)
    weighted_rewards = states[:-1] * batch.rewards[..., None]
    counts = Tables(
        start=states[0].sum(0),
        transitions=transitions if len(tables.transitions) > 1 else transitions.sum(0)[None],
        first_emissions=scatter_add(first, batch.symbols[0], states[0]).T,
        emissions=count_outcomes(tables.emissions, batch.symbols[1:], states[1:]),
        reward_bins=count_outcomes(tables.reward_bins, batch.reward_bins, states[:-1]),
        rewards=scatter_add(jnp.zeros_like(tables.rewards), reward_index, weighted_rewards),
    )
    return counts, posterior
