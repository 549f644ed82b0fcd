"""`make_model`: builds a `Model` from arrays, after checking them."""

from typing import Any

import numpy as np
import scipy.sparse

from jaxrl_bmdp.core.validation import check_size
from jaxrl_bmdp.pomdp.gaussians import Gaussians
from jaxrl_bmdp.pomdp.matrices import SparseMatrices, pack_matrices, rescale_rows, to_coo
from jaxrl_bmdp.pomdp.model import Model, check_discount, check_return_is_finite

ROW_SUM_TOLERANCE = 1e-3


def _check_array(name: str, value: Any, *shapes: tuple[int, ...]) -> Any:
    """Returns `value` in double precision, if it is finite and has one of `shapes`."""
    value = to_coo(value) if isinstance(value, SparseMatrices) else value
    is_sparse = scipy.sparse.issparse(value)
    array = scipy.sparse.coo_array(value, dtype=float) if is_sparse else np.asarray(value, float)
    if array.shape not in shapes:
        allowed = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise ValueError(f"{name} must have shape {allowed}, but has {list(array.shape)}")
    if not np.isfinite(array.data if is_sparse else array).all():
        raise ValueError(f"{name} must be finite")
    return array


def _check_probabilities(name: str, value: Any, *shapes: tuple[int, ...]) -> Any:
    """Like `_check_array`, for distributions along the last axis, which it rescales to sum to 1."""
    array = _check_array(name, value, *shapes)
    rows = array.reshape((-1, array.shape[-1]))
    if rows.min() < 0 or np.abs(rows.sum(-1) - 1).max() > ROW_SUM_TOLERANCE:
        raise ValueError(f"{name} must hold probabilities that sum to 1 along the last axis")
    rows = rescale_rows(rows)
    return (rows.tocoo() if scipy.sparse.issparse(rows) else rows).reshape(array.shape)


def _check_basis(basis: Gaussians, symbol_count: int) -> Gaussians:
    shape = (symbol_count, *np.shape(basis.means)[1:])
    means = _check_array("basis.means", basis.means, shape)
    scales = _check_array("basis.scales", basis.scales, shape)
    if scales.min() <= 0:
        raise ValueError("basis.scales must be positive")
    return Gaussians(means, scales)


def _store_table(table: Any) -> Any:
    return pack_matrices(table) if scipy.sparse.issparse(table) else table


def make_model(
    *,
    start: Any,
    transitions: Any,
    emissions: Any,
    rewards: Any,
    horizon: int | None = None,
    discount: float = 1.0,
    first_emissions: Any = None,
    basis: Gaussians | None = None,
) -> Model:
    """Checks known arrays, and builds a `Model` from them.

    Each of the three tables of probabilities may be a `scipy.sparse.coo_array` of the given shape.

    Args:
        start: `[S]`.
        transitions: `[A, S, S]`, or `[H, A, S, S]` to change with the step.
        emissions: `[S, O]`, `[A, S, O]` or `[H, A, S, O]`.
        rewards: `[A, S]` or `[H, A, S]`.
        horizon: `None` is the infinite horizon, which needs a `discount` below 1.
        first_emissions: `[S, O]`. By default `emissions` if those are `[S, O]`, and otherwise
            always symbol 0.
        basis: O Gaussians, for real observations.

    >>> coin = make_model(
    ...     start=[0.5, 0.5],
    ...     transitions=[np.eye(2)],
    ...     emissions=[[0.9, 0.1], [0.1, 0.9]],
    ...     rewards=[[0, 1]],
    ...     horizon=3,
    ... )
    >>> beliefs, _ = coin.filter(np.array([1, 1]), np.array([0]))
    >>> [round(float(belief), 3) for belief in beliefs[:, 1]]
    [0.9, 0.988]
    """
    horizon = None if horizon is None else check_size("horizon", horizon)
    check_return_is_finite(horizon, check_discount(discount))
    if len(np.shape(transitions)) < 3 or len(np.shape(emissions)) < 2:
        raise ValueError("transitions must be at least [A, S, S], and emissions at least [S, O]")
    state_count, action_count = np.size(start), np.shape(transitions)[-3]
    emission_shape = state_count, np.shape(emissions)[-1]

    def check_layers(check: Any, name: str, value: Any, *row_shape: int) -> Any:
        shape = (action_count, state_count, *row_shape)
        array = check(name, value, shape, (horizon or 1, *shape), (1, *shape))
        return _store_table(array.reshape((-1, *shape)))

    if len(np.shape(emissions)) == 2:
        default_first = _check_probabilities("emissions", emissions, emission_shape)
        concatenate = scipy.sparse.vstack if scipy.sparse.issparse(default_first) else np.vstack
        emissions = concatenate([default_first] * action_count).reshape((-1, *emission_shape))
    else:
        index = np.arange(state_count), np.zeros(state_count, int)
        default_first = scipy.sparse.coo_array((np.ones(state_count), index), emission_shape)
    first_emissions = default_first if first_emissions is None else first_emissions
    return Model(
        start=_check_probabilities("start", start, (state_count,)),
        transitions=check_layers(_check_probabilities, "transitions", transitions, state_count),
        emissions=check_layers(_check_probabilities, "emissions", emissions, emission_shape[1]),
        first_emissions=_store_table(
            _check_probabilities("first_emissions", first_emissions, emission_shape)
        ),
        rewards=check_layers(_check_array, "rewards", rewards),
        basis=None if basis is None else _check_basis(basis, emission_shape[1]),
        horizon=horizon,
        discount=discount,
    )
