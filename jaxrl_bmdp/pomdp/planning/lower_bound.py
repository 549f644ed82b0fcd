"""A lower bound, by point-based policy iteration.

Each iteration backs up every belief, links the alpha vectors into a finite-state controller, and
evaluates that controller. The vectors of a closed controller are consistent with one another, so
the policy that acts greedily on them earns at least their value.
"""

import numpy as np

from jaxrl_bmdp.pomdp.planning.backup import back_up_beliefs
from jaxrl_bmdp.pomdp.planning.belief_sets import (
    BeliefSampler,
    BeliefSet,
    sample_columns,
    split_rows,
)
from jaxrl_bmdp.pomdp.planning.controllers import Nodes, evaluate_controller
from jaxrl_bmdp.pomdp.planning.fixed_point import Deadline
from jaxrl_bmdp.pomdp.planning.regions import Region, RegionModel

_SWEEPS_PER_ITERATION = 2
# An iteration adds a number of beliefs for each region, plus a fraction of the existing beliefs.
# Most are the greedy policy's, because a controller loses value where their successors are missing.
_BELIEFS_PER_REGION, _GROWTH_RATE, _GREEDY_FRACTION = 32, 0.15, 0.75
# Exploration takes a uniform action, or the best one for a state sampled from the belief.
_UNIFORM_PROBABILITY, _POSTERIOR_SAMPLING_PROBABILITY = 0.15, 0.5


def _count_symbols(region: Region) -> int:
    return max(
        sum(len(each.dynamics.emissions) for each in branches) for branches in region.branches
    )


def _select_vectors(beliefs: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    chunks = split_rows(len(beliefs), len(vectors))
    return np.concatenate([(beliefs[rows] @ vectors.T).argmax(1) for rows in chunks])


class LowerBound:
    """Alpha vectors for a growing set of beliefs, and the best controller so far.

    Args:
        state_actions: `[S]` a good action for each state, to guide exploration.

    Attributes:
        best: The value from the start and the controller that has it, updated in one assignment.
    """

    def __init__(
        self, model: RegionModel, state_actions: np.ndarray, tolerance: float, deadline: Deadline
    ) -> None:
        self._model, self._state_actions, self._deadline = model, state_actions, deadline
        self._rng = np.random.default_rng(0)
        self._greedy_sampler = BeliefSampler(model, self._act_greedily, self._rng, deadline)
        self._exploration_sampler = BeliefSampler(model, self._explore_actions, self._rng, deadline)
        self._belief_set = BeliefSet(model, self._rng)
        sizes = [len(region.states) for region in model.regions]
        self._belief_set.add_beliefs(
            {i: [np.full((1, size), 1 / size)] for i, size in enumerate(sizes)}
        )
        self._region_order = list(range(len(sizes)))
        actions = np.arange(len(model.rewards))
        constant_policies = [
            Nodes(actions, np.tile(actions[:, None], _count_symbols(region)), region.rewards)
            for region in model.regions
        ]
        controller = evaluate_controller(model, constant_policies, tolerance, deadline)
        self.best = self._compute_start_value(controller), controller
        self._vectors = [nodes.vectors for nodes in controller]
        self._actions = [nodes.actions for nodes in controller]

    def improve_bound(self, tolerance: float) -> None:
        """Runs one iteration, whose controller is evaluated to within `tolerance`."""
        count = _BELIEFS_PER_REGION * (len(self._vectors) + 1) + _GROWTH_RATE * len(
            self._belief_set
        )
        self._exploration_sampler.extend_set(self._belief_set, int((1 - _GREEDY_FRACTION) * count))
        self._greedy_sampler.extend_set(self._belief_set, int(_GREEDY_FRACTION * count))
        for _ in range(_SWEEPS_PER_ITERATION):
            self._region_order.reverse()
            for index in self._region_order:
                self._back_up_region(index)
        controller = [self._link_nodes(index) for index in range(len(self._vectors))]
        controller = evaluate_controller(self._model, controller, tolerance, self._deadline)
        if (value := self._compute_start_value(controller)) > self.best[0]:
            self.best = value, controller
        for index, nodes in enumerate(controller):
            self._add_vectors(index, nodes.vectors, nodes.actions)

    def _compute_start_value(self, controller: list[Nodes]) -> float:
        start = self._model.start
        return sum((joints @ controller[index].vectors.T).max(1).sum() for index, joints in start)

    def _act_greedily(self, index: int, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return beliefs, self._actions[index][_select_vectors(beliefs, self._vectors[index])]

    def _explore_actions(self, index: int, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        states = self._model.regions[index].states[sample_columns(self._rng, beliefs)]
        draws = self._rng.random(len(beliefs))
        actions = np.select(
            [draws < _UNIFORM_PROBABILITY, 1 - draws < _POSTERIOR_SAMPLING_PROBABILITY],
            [
                self._rng.integers(len(self._model.rewards), size=len(draws)),
                self._state_actions[states],
            ],
            self._act_greedily(index, beliefs)[1],
        )
        return beliefs, actions

    def _add_vectors(self, index: int, vectors: np.ndarray, actions: np.ndarray) -> None:
        """Merges `vectors` into region `index`, keeping those that are best at some belief."""
        vectors = np.concatenate([vectors, self._vectors[index]])
        actions = np.concatenate([actions, self._actions[index]])
        kept = np.unique(_select_vectors(self._belief_set.beliefs[index], vectors))
        self._vectors[index], self._actions[index] = vectors[kept], actions[kept]

    def _back_up_action(
        self, region: Region, action: int, beliefs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `[N, K]` vectors and `[N, O]` edges of the best plans that start with `action`."""
        vectors, branch_edges = np.tile(region.rewards[action], (len(beliefs), 1)), []
        for target, dynamics in region.branches[action]:
            next_vectors = self._vectors[target]
            edges = np.zeros((len(beliefs), len(dynamics.emissions)), int)
            for rows in split_rows(len(beliefs), edges.shape[1] * max(next_vectors.shape)):
                self._deadline.raise_if_passed()
                values, edges[rows] = back_up_beliefs(dynamics, beliefs[rows], next_vectors)
                vectors[rows] += self._model.discount * values
            branch_edges.append(edges)
        return vectors, np.hstack(branch_edges)

    def _back_up_region(self, index: int) -> None:
        region, beliefs = self._model.regions[index], self._belief_set.beliefs[index]
        vectors, actions = self._back_up_action(region, 0, beliefs)[0], np.zeros(len(beliefs), int)
        for action in range(1, len(region.rewards)):
            candidates = self._back_up_action(region, action, beliefs)[0]
            is_better = np.vecdot(candidates, beliefs) > np.vecdot(vectors, beliefs)
            vectors[is_better], actions[is_better] = candidates[is_better], action
        self._add_vectors(index, vectors, actions)

    def _link_nodes(self, index: int) -> Nodes:
        """Gives each vector of region `index` the best edges for the beliefs where it is best."""
        region, beliefs = self._model.regions[index], self._belief_set.beliefs[index]
        vectors, actions = self._vectors[index], self._actions[index]
        belief_sums = np.zeros(vectors.shape)
        np.add.at(belief_sums, _select_vectors(beliefs, vectors), beliefs)
        edges = np.zeros((len(actions), _count_symbols(region)), int)
        for action in np.unique(actions):
            action_edges = self._back_up_action(region, action, belief_sums[actions == action])[1]
            edges[actions == action, : action_edges.shape[1]] = action_edges
        return Nodes(actions, edges, vectors)
