"""The beliefs at which a bound is improved, sampled from simulated trajectories."""

import collections
import hashlib
from collections.abc import Callable, Iterator

import numpy as np

from jaxrl_bmdp.pomdp.planning.backup import predict_joints
from jaxrl_bmdp.pomdp.planning.fixed_point import Deadline
from jaxrl_bmdp.pomdp.planning.regions import RegionModel

_MAX_STORED_ENTRIES = 2**24
_MAX_CHUNK_ENTRIES = 2**20
_STEPS_PER_SAMPLE = 8
_DUPLICATE_RESOLUTION = 1e-7

type BeliefsByRegion = dict[int, list[np.ndarray]]
type Behaviour = Callable[[int, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps a region's index and `[N, K]` beliefs to the beliefs to continue from, and their actions."""


def split_rows(row_count: int, entries_per_row: int) -> Iterator[slice]:
    """Splits rows into chunks whose intermediate arrays stay small."""
    size = max(_MAX_CHUNK_ENTRIES // entries_per_row, 16)
    return (slice(first, first + size) for first in range(0, row_count, size))


def sample_columns(rng: np.random.Generator, weights: np.ndarray) -> np.ndarray:
    """Samples one column for each row of `weights`. A column of weight zero is never returned."""
    cumulative = weights.cumsum(1)
    return (cumulative < (1 - rng.random((len(weights), 1))) * cumulative[:, -1:]).sum(1)


def _normalise_rows(joints: np.ndarray) -> np.ndarray:
    return joints / joints.sum(1, keepdims=True)


class BeliefSet:
    """Distinct beliefs for each region, starting with those after the first observation.

    Attributes:
        beliefs: `[N, K]` for each region. Rows are only ever appended.
    """

    def __init__(self, model: RegionModel, rng: np.random.Generator) -> None:
        self._rng = rng
        self.beliefs = [np.zeros((0, len(region.states))) for region in model.regions]
        self._digests: set[tuple[int, bytes]] = set()
        self.add_beliefs({index: [_normalise_rows(joints)] for index, joints in model.start})

    def __len__(self) -> int:
        return sum(map(len, self.beliefs))

    def add_beliefs(self, candidates: BeliefsByRegion, max_count: int | None = None) -> None:
        """Adds the `candidates` that are new, or a random sample of `max_count` of them."""
        new_beliefs = {}
        for index, arrays in candidates.items():
            beliefs = np.concatenate(arrays)
            rounded = np.ceil(beliefs / _DUPLICATE_RESOLUTION).astype(np.int32, order="C")
            for belief, row in zip(beliefs, rounded, strict=True):
                if (key := (index, hashlib.sha256(row).digest())) not in self._digests:
                    new_beliefs[key] = belief
        keys, additions = list(new_beliefs), collections.defaultdict(list)
        for position in self._rng.permutation(len(keys))[:max_count]:
            self._digests.add(key := keys[position])
            additions[key[0]].append(new_beliefs[key])
        for index, rows in additions.items():
            self.beliefs[index] = np.concatenate([self.beliefs[index], rows])


class BeliefSampler:
    """Simulates trajectories of beliefs under `behaviour`, and resumes them at each call.

    A trajectory ends with probability 1 - discount at each step, so that beliefs are sampled in
    proportion to their weight in the value of the start.
    """

    def __init__(
        self, model: RegionModel, behaviour: Behaviour, rng: np.random.Generator, deadline: Deadline
    ) -> None:
        self._model, self._behaviour, self._rng, self._deadline = model, behaviour, rng, deadline
        self._trajectories: BeliefsByRegion = collections.defaultdict(list)

    def extend_set(self, belief_set: BeliefSet, count: int) -> None:
        """Adds up to `count` beliefs to `belief_set`, unless they have reached the memory limit."""
        if sum(each.size for each in belief_set.beliefs) >= _MAX_STORED_ENTRIES:
            return
        mean_width = sum(each.size for each in belief_set.beliefs) / len(belief_set)
        trajectory_count = min(count, int(_MAX_STORED_ENTRIES / mean_width / _STEPS_PER_SAMPLE))
        visited = collections.defaultdict(list)
        for _ in range(_STEPS_PER_SAMPLE):
            self._start_trajectories(trajectory_count)
            trajectories, self._trajectories = self._trajectories, collections.defaultdict(list)
            for index, arrays in trajectories.items():
                self._deadline.raise_if_passed()
                beliefs, actions = self._behaviour(index, np.concatenate(arrays))
                visited[index].append(beliefs)
                continues = self._rng.random(len(beliefs)) < self._model.discount
                for action in np.unique(actions[continues]):
                    self._advance_beliefs(index, action, beliefs[continues & (actions == action)])
        belief_set.add_beliefs(visited, count)

    def _start_trajectories(self, count: int) -> None:
        """Starts trajectories until there are about `count`."""
        count -= sum(len(each) for arrays in self._trajectories.values() for each in arrays)
        for index, joints in self._model.start:
            rows = np.repeat(joints, self._rng.poisson(max(count, 0) * joints.sum(1)), axis=0)
            if len(rows):
                self._trajectories[index].append(_normalise_rows(rows))

    def _advance_beliefs(self, index: int, action: int, beliefs: np.ndarray) -> None:
        branches = self._model.regions[index].branches[action]
        width = sum(branch.dynamics.emissions.size for branch in branches)
        for rows in split_rows(len(beliefs), width):
            joints = [predict_joints(branch.dynamics, beliefs[rows]) for branch in branches]
            symbols = sample_columns(self._rng, np.hstack([each.sum(-1) for each in joints]))
            for branch, each in zip(branches, joints, strict=True):
                if (selected := (symbols >= 0) & (symbols < each.shape[1])).any():
                    posteriors = _normalise_rows(each[selected, symbols[selected]])
                    self._trajectories[branch.target].append(posteriors)
                symbols -= each.shape[1]
