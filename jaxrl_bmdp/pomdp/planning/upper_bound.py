"""An upper bound: the fast informed bound, tightened on a growing set of beliefs.

The optimal action value Q(b, a) is convex in b. So if a belief is a non-negative combination of
other beliefs, the same combination of their upper bounds is an upper bound for it. Here each
successor of a belief in the set is a combination of members of the set and of single states, which
are together called grid points. That defines a finite Bellman equation, whose solution bounds Q at
every grid point.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxrl_bmdp.pomdp.planning.backup import predict_joints
from jaxrl_bmdp.pomdp.planning.belief_sets import (
    BeliefSampler,
    BeliefSet,
    sample_columns,
    split_rows,
)
from jaxrl_bmdp.pomdp.planning.fixed_point import Deadline, bound_fixed_point
from jaxrl_bmdp.pomdp.planning.interpolation import Interpolator
from jaxrl_bmdp.pomdp.planning.regions import RegionModel

# An iteration adds this many beliefs, plus this fraction of those that there are.
_SAMPLE_COUNT, _SAMPLE_GROWTH = 128, 0.3
# Sampled trajectories jump to a single state this often, since combinations end in those too.
_REVEAL_PROBABILITY = 0.1
_MAX_WEIGHTS = 2**25


class _Successors(NamedTuple):
    """R successors: the flat (point, action) that each follows, and its `[R, points]` weights."""

    sources: np.ndarray
    weights: Any


def _list_state_successors(model: RegionModel, action: int) -> _Successors:
    """The successor of each state for each observation, as a combination of states."""
    transitions, emissions = model.transitions[action].tocoo(), model.emissions[action]
    state_count, action_count = transitions.shape[0], len(model.rewards)
    if action_count * np.diff(emissions.indptr)[transitions.col].sum() > _MAX_WEIGHTS:
        # Revealing the next state is a looser bound, and has only the entries of the transitions.
        emissions = scipy.sparse.eye_array(state_count, format="csr")
    terms = emissions[transitions.col].tocoo()
    entries = terms.row
    pairs, rows = np.unique_inverse(transitions.row[entries] * np.int64(terms.shape[1]) + terms.col)
    weights = scipy.sparse.csr_array(
        (transitions.data[entries] * terms.data, (rows, transitions.col[entries])),
        (len(pairs), state_count),
    )
    return _Successors(pairs // terms.shape[1] * action_count + action, weights)


class UpperBound:
    """Upper bounds on the action values of the grid points: the S states, then the sampled beliefs.

    Attributes:
        q_values: `[points, A]`.
        value: The upper bound at the start.
    """

    def __init__(self, model: RegionModel, tolerance: float, deadline: Deadline) -> None:
        self._model, self._deadline, self._rng = model, deadline, np.random.default_rng(0)
        self._sampler = BeliefSampler(model, self._act_optimistically, self._rng, deadline)
        self._belief_set = BeliefSet(model, self._rng)
        self._points = [np.zeros(0, int) for _ in model.regions]
        self._rewards = model.rewards.T
        self._is_in_set = np.zeros(len(self._rewards), bool)
        self._state_successors = [
            _list_state_successors(model, a) for a in range(len(model.rewards))
        ]
        self._weight_count = 0
        self._max_weights_per_belief = max(
            sum(branch.dynamics.emissions.size for branch in itertools.chain(*region.branches))
            for region in model.regions
        )
        self.q_values = np.full(self._rewards.shape, model.rewards.max() / (1 - model.discount))
        self.value = np.inf
        self._solve_equation(self._state_successors, tolerance)

    def improve_bound(self, tolerance: float) -> None:
        """Adds beliefs, and solves the new Bellman equation to within `tolerance`."""
        if self._weight_count < _MAX_WEIGHTS:
            count = _SAMPLE_COUNT + int(_SAMPLE_GROWTH * len(self._belief_set))
            count = min(count, _MAX_WEIGHTS // self._max_weights_per_belief + 1)
            self._sampler.extend_set(self._belief_set, count)
            self._add_points()
        successors = []
        for sources, weights in self._state_successors:
            is_kept = ~self._is_in_set[sources // len(self._model.rewards)]
            successors.append(_Successors(sources[is_kept], weights[is_kept]))
            successors[-1].weights.resize(is_kept.sum(), len(self.q_values))
        for index in range(len(self._points)):
            successors += self._generate_belief_successors(index)
        self._solve_equation(successors, tolerance)

    def _interpolate_q_values(self, index: int, joints: np.ndarray) -> np.ndarray:
        interpolator, q_values = self._interpolators[index], []
        for rows in split_rows(len(joints), max(len(interpolator), joints.shape[1])):
            q_values.append(interpolator.decompose_joints(joints[rows]) @ self.q_values)
        return np.concatenate(q_values)

    def _act_optimistically(self, index: int, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_revealed = self._rng.random((len(beliefs), 1)) < _REVEAL_PROBABILITY
        states = sample_columns(self._rng, beliefs)[:, None]
        beliefs = np.where(is_revealed, states == np.arange(beliefs.shape[1]), beliefs)
        return beliefs, self._interpolate_q_values(index, beliefs).argmax(1)

    def _add_points(self) -> None:
        """Numbers the new beliefs. One that is a single state takes over that state's point."""
        q_values, rewards, point_count = [self.q_values], [self._rewards], len(self.q_values)
        for index, region in enumerate(self._model.regions):
            if not len(beliefs := self._belief_set.beliefs[index][len(self._points[index]) :]):
                continue
            points = region.states[beliefs.argmax(1)]
            is_new = (np.count_nonzero(beliefs, axis=1) > 1) | self._is_in_set[points]
            self._is_in_set[points[~is_new]] = True
            points[is_new] = np.arange(point_count, point_count := point_count + is_new.sum())
            self._points[index] = np.append(self._points[index], points)
            q_values.append(self._interpolate_q_values(index, beliefs)[is_new])
            rewards.append(beliefs[is_new] @ region.rewards.T)
        self.q_values, self._rewards = np.concatenate(q_values), np.concatenate(rewards)
        self._update_interpolators()

    def _update_interpolators(self) -> None:
        self._interpolators = [
            Interpolator(region.states, beliefs[: len(points)], points, self.q_values)
            for region, beliefs, points in zip(
                self._model.regions, self._belief_set.beliefs, self._points, strict=True
            )
        ]

    def _generate_belief_successors(self, index: int) -> Iterator[_Successors]:
        beliefs, points = self._belief_set.beliefs[index], self._points[index]
        for action, branches in enumerate(self._model.regions[index].branches):
            sources = points * len(self._model.rewards) + action
            for target, dynamics in branches:
                interpolator = self._interpolators[target]
                symbol_count, width = dynamics.emissions.shape
                entries_per_row = symbol_count * max(len(interpolator), 4 * width)
                for rows in split_rows(len(beliefs), entries_per_row):
                    self._deadline.raise_if_passed()
                    joints = predict_joints(dynamics, beliefs[rows])
                    possible = np.nonzero(joints.any(-1))
                    weights = interpolator.decompose_joints(joints[possible])
                    yield _Successors(sources[rows][possible[0]], weights)

    def _solve_equation(self, successors: list[_Successors], tolerance: float) -> None:
        sources = np.concatenate([each.sources for each in successors])
        weights = scipy.sparse.vstack([each.weights for each in successors], format="csr")
        self._weight_count = weights.nnz

        def apply_bellman_operator(q_values: np.ndarray) -> np.ndarray:
            values = np.ascontiguousarray((weights @ q_values).T).max(0)
            next_values = np.bincount(sources, values, q_values.size).reshape(q_values.shape)
            return self._rewards + self._model.discount * next_values

        _, q_values = bound_fixed_point(
            apply_bellman_operator, self.q_values, self._model.discount, tolerance, self._deadline
        )
        self.q_values = np.minimum(self.q_values, q_values)
        self._update_interpolators()
        start_q_values = (self._interpolate_q_values(*each) for each in self._model.start)
        self.value = min(self.value, sum(each.max(1).sum() for each in start_q_values))
