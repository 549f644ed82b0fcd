"""The tabular model class of Algorithm 2, fitted by EM from several starts."""

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp._utils.trees import set_entry, take
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.em import SymbolBatch, Tables, compute_expected_counts
from jaxrl_bmdp.pomdp.embed_to_control.dataset import REWARD_BIN_COUNT, Dataset
from jaxrl_bmdp.pomdp.embed_to_control.representation import Representation
from jaxrl_bmdp.pomdp.embed_to_control.search import SearchSpace
from jaxrl_bmdp.pomdp.embed_to_control.shrinkage import estimate_layered_tables
from jaxrl_bmdp.pomdp.embed_to_control.windows import Windows
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.probability import normalise_rows
from jaxrl_bmdp.pomdp.termination import append_end_state, compute_end_probabilities

_RESTART_BATCHES = 3
_RESTART_STEPS = 30
# On all the data, a fit takes as many EM steps as this number of batches allows, within the limits.
_FULL_BATCHES = 120
_FULL_STEP_LIMITS = (2, 20)
_PERTURBATION_WEIGHT = 0.3
# Added to probabilities before the search takes their logarithm, so that zeros can grow.
_PROBABILITY_FLOOR = 0.01
_SEARCHED_TABLES = "start", "transitions", "first_emissions", "emissions"


def _sample_start(key: Array, tables: Tables, weight: Array) -> Tables:
    """A convex combination of `tables` and random ones, which have the given `weight`."""
    _, action_count, state_count, symbol_count = tables.emissions.shape
    shape = action_count, state_count, state_count + symbol_count
    noise = jax.random.uniform(make_philox_key(key), shape)
    emissions = normalise_rows(noise[0, :, state_count:] ** 3 + 0.01)
    random = Tables(
        start=jnp.asarray(1 / state_count),
        transitions=(normalise_rows(noise[..., :state_count]) + jnp.eye(state_count)) / 2,
        first_emissions=emissions,
        emissions=emissions,
        reward_bins=jnp.asarray(1 / tables.reward_bins.shape[-1]),
        rewards=tables.rewards,
    )
    pooled = jnp.broadcast_to(tables.emissions.mean(0), tables.emissions.shape)
    return optax.incremental_update(random, tables.replace(emissions=pooled), weight)


def _run_em(
    tables: Tables, dataset: Dataset, shares_emissions: Array, batch_count: Array, step_count: Array
) -> tuple[Tables, Array]:
    """The tables after `step_count` steps, and the penalised log likelihood before the last."""

    def update_tables(_: Array, carry: tuple[Tables, Array]) -> tuple[Tables, Array]:
        def count_batch(batch: Trajectories, is_live: Array) -> tuple[Tables, Array]:
            symbols, bins = batch.observations[..., 0], dataset.compute_reward_bins(batch)
            columns = SymbolBatch(symbols.T, batch.actions.T, batch.rewards.T, bins.T, is_live)
            counts, posterior = compute_expected_counts(carry[0], columns)
            return counts, (is_live[0] * posterior.log_likelihoods).sum()

        counts, log_likelihood = dataset.sum_batches(count_batch, batch_count)
        tables, penalty = estimate_layered_tables(counts, shares_emissions)
        return tables, jnp.nan_to_num(log_likelihood - penalty, nan=-jnp.inf)

    return jax.lax.fori_loop(0, step_count, update_tables, (tables, jnp.zeros(())))


@stored("pomdp.etc.tabular_fit")
class TabularFit(struct.PyTreeNode):
    """Two fits, of which the first shares its emissions among all layers and actions.

    Free emissions can absorb the evidence for a new state, so both fits are maintained.

    Attributes:
        tables: The two sets of tables, stacked.
        scores: `[2]` their penalised log likelihoods, which are -inf before any data.
    """

    tables: Tables
    scores: Array


class TabularClass(struct.PyTreeNode):
    """The models with `num_states` states, whose tables may depend on the layer.

    If `can_end`, they also have an end state.
    """

    windows: Windows
    num_states: int = struct.field(pytree_node=False)
    discount: float = struct.field(pytree_node=False)
    can_end: bool = struct.field(pytree_node=False)

    def make_empty_fit(self) -> TabularFit:
        """Uniform tables."""
        windows, num_states = self.windows, self.num_states
        rows = 2, windows.horizon, windows.num_actions, num_states
        tables = Tables(
            start=jnp.ones((2, num_states)),
            transitions=jnp.ones((*rows, num_states)),
            first_emissions=jnp.ones((2, num_states, windows.num_symbols)),
            emissions=jnp.ones((*rows, windows.num_symbols)),
            reward_bins=jnp.ones((*rows, REWARD_BIN_COUNT * (1 + self.can_end))),
            rewards=jnp.ones(rows),
        )
        return TabularFit(jax.tree.map(normalise_rows, tables), jnp.full(2, -jnp.inf, float))

    def refit(self, key: Array, fit: TabularFit, dataset: Dataset) -> TabularFit:
        """Continues both fits, and replaces one if a new start reaches a higher score."""
        leader = take(fit.tables, fit.scores.argmax())
        weights = jnp.array([jnp.where(fit.scores.max() > -jnp.inf, _PERTURBATION_WEIGHT, 1), 1])
        full_step_count = jnp.clip(_FULL_BATCHES // dataset.batch_count, *_FULL_STEP_LIMITS)

        def refit_one(inputs: tuple[Array, Tables, Array]) -> tuple[Tables, Array]:
            key, incumbent, shares_emissions = inputs
            starts = jax.vmap(_sample_start, (0, None, 0))(
                derive_keys(key, 0, (2,)), leader, weights
            )

            # Runs 0 and 1 train the starts on a sample. On all the data, run 2 trains the better
            # start and run 3 the incumbent. They share one loop, so that EM is compiled once.
            def run_candidate(index: Array, runs: TabularFit) -> TabularFit:
                is_full = index >= 2
                result = _run_em(
                    take(runs.tables, jnp.where(index == 2, runs.scores[:2].argmax(), index)),
                    dataset,
                    shares_emissions,
                    jnp.minimum(dataset.batch_count, jnp.where(is_full, 2**30, _RESTART_BATCHES)),
                    jnp.where(is_full, full_step_count, _RESTART_STEPS),
                )
                return set_entry(runs, index, TabularFit(*result))

            stacked = jax.tree.map(lambda new, old: jnp.stack([*new, old, old]), starts, incumbent)
            runs = jax.lax.fori_loop(0, 4, run_candidate, TabularFit(stacked, jnp.zeros(4)))
            return take((runs.tables, runs.scores), 2 + runs.scores[2:].argmax())

        inputs = derive_keys(key, 1, (2,)), fit.tables, jnp.array([True, False])
        return TabularFit(*jax.lax.map(refit_one, inputs))

    def get_representation(self, fit: TabularFit) -> Representation:
        """The model of higher score."""
        tables = take(fit.tables, fit.scores.argmax())
        model = tables.to_model(self.windows.horizon)
        if self.can_end:
            model = append_end_state(model, compute_end_probabilities(tables.reward_bins))
        return Representation(model.replace(discount=self.discount), None, self.windows.future)

    def make_search_space(self, fit: TabularFit, fitted: Model) -> SearchSpace:
        """Offsets on the logits of the `fitted` probabilities. An end state stays absorbing."""

        def build_model(offsets: PyTree, step_size: Array) -> tuple[Model, None]:
            def shift_rows(rows: Array, offset: Array) -> Array:
                shifted = jax.nn.softmax(jnp.log(rows + _PROBABILITY_FLOOR) + offset)
                return rows + step_size * (shifted - rows)

            shifted = jax.tree.map(shift_rows, tables, offsets)
            if self.can_end:
                shifted["transitions"] = shifted["transitions"].at[..., -1, :].set(end_row)
            return fitted.replace(**shifted), None

        tables = {name: getattr(fitted, name) for name in _SEARCHED_TABLES}
        end_row = fitted.transitions[..., -1, :]
        return SearchSpace(fitted, optax.tree.zeros_like(tables), build_model)
