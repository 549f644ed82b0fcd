"""Sawtooth interpolation of an upper bound, as sparse weights on its grid points."""

from typing import Any

import numpy as np
import scipy.sparse

_CANDIDATE_COUNT = 4
# A norm of this order approximates the maximum norm. Its terms are clipped to fit float64.
_NORM_ORDER, _NORM_FLOOR, _NORM_CEILING = 16, 1e-15, 1e3


def _raise_to_norm_order(values: np.ndarray) -> np.ndarray:
    for _ in range(_NORM_ORDER.bit_length() - 1):
        values = values * values
    return values


class Interpolator:
    """Writes the unnormalised beliefs of one region as combinations of its points.

    This is sawtooth interpolation: one member of the belief set, plus states. The weight of a
    member p in a belief b is min(b / p), and the best member maximises its weight times its gain:
    how far its bound lies below that of its states.

    Only a few candidates get their exact weight. Most come from a matrix product, which gives a
    norm of p / (b gain). That norm may miss a member equal to b, on which convergence depends, so
    the last candidate is the nearest member along a random projection.
    """

    def __init__(
        self, states: np.ndarray, beliefs: np.ndarray, points: np.ndarray, q_values: np.ndarray
    ) -> None:
        self._states, self._point_count = states, len(q_values)
        gains = beliefs @ q_values[states].max(1) - q_values[points].max(1)
        self._projection = np.random.default_rng(0).random(len(states))
        members = np.flatnonzero(gains > _NORM_FLOOR * gains.max(initial=0))
        members = members[np.argsort(beliefs[members] @ self._projection)]
        self._beliefs, self._points, self._gains = beliefs[members], points[members], gains[members]
        keys = self._beliefs @ self._projection
        self._key_boundaries = (keys[1:] + keys[:-1]) / 2
        scaled = self._beliefs * (self._gains.max(initial=0) / self._gains[:, None])
        self._powers = _raise_to_norm_order(np.clip(scaled, _NORM_FLOOR, _NORM_CEILING))

    def __len__(self) -> int:
        return len(self._points)

    def _select_members(self, joints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of `[R, K]` `joints`, the index of the best member and its weight."""
        beliefs = joints / joints.sum(1, keepdims=True)
        inverses = _raise_to_norm_order(1 / np.maximum(beliefs, _NORM_FLOOR))
        stride = min(_CANDIDATE_COUNT, len(self))
        by_norm = [
            (inverses @ self._powers[i::stride].T).argmin(1) * stride + i for i in range(stride)
        ]
        nearest = self._key_boundaries.searchsorted(beliefs @ self._projection)
        candidates = np.array([*by_norm, nearest])
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            weights = np.fmin.reduce(joints / self._beliefs[candidates], axis=-1)
        best = (weights * self._gains[candidates]).argmax(0), np.arange(len(joints))
        return candidates[best], weights[best]

    def decompose_joints(self, joints: np.ndarray) -> Any:
        """The sparse `[R, points]` weights that combine to `[R, K]` `joints`."""
        values, columns = joints, np.broadcast_to(self._states, joints.shape)
        if len(self):
            members, weights = self._select_members(joints)
            remainder = joints - weights[:, None] * self._beliefs[members]
            values = np.column_stack([remainder * (remainder > _NORM_FLOOR * joints), weights])
            columns = np.column_stack([columns, self._points[members]])
        is_used = values > 0
        offsets = np.append(0, is_used.sum(1).cumsum())
        return scipy.sparse.csr_array(
            (values[is_used], columns[is_used].astype(np.int32), offsets.astype(np.int32)),
            (len(joints), self._point_count),
        )
