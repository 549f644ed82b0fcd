"""Converts observations of a Gymnasium space to arrays of at most 32 bits per element."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

_DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete)
_ARRAY_SPACES = (spaces.Box, spaces.MultiBinary, *_DISCRETE_SPACES)
_MAX_FLOAT_ERROR = 0.5
"""Rounding a float by this much or more can merge values that differ by 1."""


class _Entry(NamedTuple):
    """A leaf of an observation space, and the keys of `Dict` and `Tuple` that lead to it."""

    path: tuple[Any, ...]
    space: spaces.Space

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def get_value(self, obs: Any) -> Any:
        try:
            for key in self.path:
                obs = obs[key]
        except LookupError, TypeError:
            raise ValueError(f"{self.name} is in observation_space, but is missing") from None
        return obs

    def copy_value(self, obs: Any) -> np.ndarray:
        """The entry's value in `obs` as a new array."""
        value = self.get_value(obs)
        if isinstance(self.space, _ARRAY_SPACES):
            array = np.array(value)
            if array.dtype.kind not in "biuf" or array.size != math.prod(self.space.shape or ()):
                raise ValueError(
                    f"{self.name} has dtype {array.dtype} and shape {array.shape}, but "
                    f"observation_space has shape {self.space.shape}"
                )
            return array.ravel()
        if not self.space.contains(value):
            raise ValueError(f"{self.name} is {value!r}, which is outside {self.space}")
        return np.array(spaces.flatten(self.space, value))


def _iterate_entries(space: spaces.Space, path: tuple[Any, ...] = ()) -> Iterator[_Entry]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield _Entry(path, space)
        return
    children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    for key, child in children:
        yield from _iterate_entries(child, (*path, key))


def _flatten_space(space: spaces.Space) -> spaces.Box | None:
    """The flat form of `space`, or None if it has no array form of a fixed size."""
    try:
        flat_space = spaces.flatten_space(space)
    except NotImplementedError:
        return None
    return flat_space if isinstance(flat_space, spaces.Box) else None


def _cast_values(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Casts `values` to `dtype`. Only the rounding of a float's fractional part is accepted."""
    if np.can_cast(values.dtype, dtype):
        return values.astype(dtype, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
        if values.dtype.kind == dtype.kind == "f":
            is_changed = np.abs(cast - values) >= _MAX_FLOAT_ERROR
        else:
            is_changed = (cast.astype(values.dtype) != values) | ((cast < 0) != (values < 0))
    if is_changed.any():
        raise ValueError(
            f"{name} has the {values.dtype} value {values[is_changed][0]}, which {dtype} cannot "
            "represent; observations are converted to 32 bits, so rescale or split it with "
            "gymnasium.wrappers.TransformObservation"
        )
    return cast


def _encode_one_hot(entry: _Entry, values: np.ndarray) -> np.ndarray:
    """Concatenates an indicator vector for each column of `[B, N]` discrete `values`."""
    space: Any = entry.space
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    indicators = []
    for column, start, size in zip(values.T, np.ravel(space.start), sizes, strict=True):
        indicators.append(column[:, None] == int(start) + np.arange(size))
        if not (is_valid := indicators[-1].any(axis=1)).all():
            raise ValueError(
                f"{entry.name} has the value {column[~is_valid][0]}, which is outside {space}; "
                "declare a space that contains it"
            )
    return np.concatenate(indicators, axis=1)


def _split_steps(space: spaces.Space, values: Any) -> list[Any]:
    """The observation of each step, from a sequence or from Minari's dict or tuple of sequences."""
    if isinstance(space, spaces.Dict) and isinstance(values, Mapping):
        keys = [key for key in space if key in values]
        columns = [_split_steps(space[key], values[key]) for key in keys]
        return [dict(zip(keys, row, strict=True)) for row in _zip_columns(columns)]
    if isinstance(space, spaces.Tuple) and isinstance(values, tuple):
        if len(values) != len(space):
            raise ValueError(f"observations has {len(values)} entries, but its space {len(space)}")
        return _zip_columns(list(map(_split_steps, space, values, strict=True)))
    return list(values)


def _zip_columns(columns: list[list[Any]]) -> list[tuple[Any, ...]]:
    if len(lengths := set(map(len, columns))) > 1:
        raise ValueError(f"the entries of observations differ in length: {sorted(lengths)}")
    return list(zip(*columns, strict=True))


class ObservationEncoder:
    """Encodes the observations of one space, in two stages so that most work is per batch.

    An array space keeps its shape. Any other space is flattened as by `gymnasium.spaces.flatten`.
    An entry with no array form, such as MiniGrid's mission, is omitted and must be constant.
    A value outside its space is kept if the encoding can represent it, and is an error otherwise.

    Attributes:
        spec: The shape and dtype of one encoded observation.
    """

    def __init__(self, space: spaces.Space) -> None:
        self._space = space
        self._is_array = isinstance(space, _ARRAY_SPACES)
        flat_spaces = [
            (entry, space if self._is_array else _flatten_space(entry.space))
            for entry in _iterate_entries(space)
        ]
        array_spaces: list[Any] = [flat for _, flat in flat_spaces if flat is not None]
        if not array_spaces:
            names = (f"{entry.name} is a {type(entry.space).__name__}" for entry, _ in flat_spaces)
            raise ValueError(
                f"the observation space has no numeric entry of a fixed shape: {', '.join(names)}; "
                "convert it with gymnasium.wrappers.TransformObservation"
            )
        self._array_entries = [entry for entry, flat in flat_spaces if flat is not None]
        self._constant_entries = [entry for entry, flat in flat_spaces if flat is None]
        self._constants: dict[tuple[Any, ...], Any] = {}
        self._offset = int(space.start) if isinstance(space, spaces.Discrete) else 0
        shape = space.shape if self._is_array else (sum(flat.shape[0] for flat in array_spaces),)
        dtype = np.result_type(*(flat.dtype for flat in array_spaces))
        # At most 32 bits, so that the dtype does not depend on `jax_enable_x64` in any thread.
        self.spec = jax.ShapeDtypeStruct(shape, f"{dtype.kind}{min(dtype.itemsize, 4)}")

    def copy_entries(self, obs: Any) -> list[np.ndarray]:
        """The numeric entries of one observation, copied because simulators may reuse buffers."""
        for entry in self._constant_entries:
            value = entry.get_value(obs)
            if entry.path not in self._constants:
                self._constants[entry.path] = copy.deepcopy(value)
            if not data_equivalence(value, first_value := self._constants[entry.path], exact=True):
                raise ValueError(
                    f"{entry.name} varies, from {first_value!r} to {value!r}, and its space "
                    f"({type(entry.space).__name__}) has no array form; encode or remove it with "
                    "an observation wrapper, or pass reset_seed if it varies only between episodes"
                )
        return [entry.copy_value(obs) for entry in self._array_entries]

    def encode_batch(self, rows: Sequence[list[np.ndarray]]) -> np.ndarray:
        """`[B, ...]` observations from B results of `copy_entries`."""
        columns = []
        for entry, column in zip(self._array_entries, zip(*rows, strict=True), strict=True):
            values = np.array(column) - self._offset if self._offset else np.array(column)
            if not self._is_array and isinstance(entry.space, _DISCRETE_SPACES):
                values = _encode_one_hot(entry, values)
            columns.append(_cast_values(entry.name, values, self.spec.dtype))
        return np.concatenate(columns, axis=1).reshape(len(rows), *self.spec.shape)

    def encode_episode(self, observations: Any) -> np.ndarray:
        """`[T, ...]` from a sequence of observations, or a dict or tuple of sequences."""
        rows = [self.copy_entries(obs) for obs in _split_steps(self._space, observations)]
        return self.encode_batch(rows) if rows else np.zeros(0)
