"""Converts logged episodes of any lengths, in Minari's layout, to padded arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_FLAG_FIELDS = ("terminations", "truncations")


def _get_field(episode: Any, name: str) -> Any:
    return episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)


def _convert_numbers(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} has steps of different shapes") from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise ValueError(
            f"{name} must be a sequence of real numbers, but has dtype {array.dtype} and shape "
            f"{array.shape}"
        )
    return array


def _read_observations(episode: Any, encoder: Any) -> np.ndarray:
    observations = _get_field(episode, "observations")
    if encoder is not None:
        return encoder.encode_episode(observations)
    is_columnar = isinstance(observations, tuple) and not all(map(np.isscalar, observations))
    if is_columnar or isinstance(observations, Mapping):
        raise ValueError(
            f"observations is a {type(observations).__name__} of arrays; pass observation_space "
            "to encode it as from_gymnasium does, or convert it to one array"
        )
    return _convert_numbers("observations", observations)


def _read_scalars(episode: Any, name: str, length: int) -> np.ndarray:
    """`[length]` one number for each action. An absent flag field is false."""
    values = _get_field(episode, name)
    array = np.zeros(length, bool) if values is None else _convert_numbers(name, values)
    if not len(array) == array.size == length:
        raise ValueError(
            f"{name} must have shape ({length},), one number for each step, but has {array.shape}; "
            f"observations has {length + 1} entries, which must include the final observation"
        )
    return array.ravel()


def _read_episode(episode: Any, encoder: Any) -> dict[str, np.ndarray]:
    for name in ("observations", "actions", "rewards"):
        if _get_field(episode, name) is None:
            raise ValueError(f"the field {name} is missing from this {type(episode).__name__}")
    observations = _read_observations(episode, encoder)
    if (length := len(observations) - 1) < 1:
        raise ValueError(f"observations must have at least 2 entries, but has {length + 1}")
    fields = {
        name: _read_scalars(episode, name, length) for name in ("actions", "rewards", *_FLAG_FIELDS)
    }
    for name in _FLAG_FIELDS:
        if fields[name][:-1].any():
            raise ValueError(
                f"{name} is true at step {np.flatnonzero(fields[name])[0]}, but the episode has "
                f"{length} steps; split it into one episode for each reset"
            )
    return fields | {"observations": observations}


def _stack_padded(arrays: list[np.ndarray], mode: Any) -> np.ndarray:
    length = max(map(len, arrays))
    other_axes = [(0, 0)] * (arrays[0].ndim - 1)
    return np.stack([np.pad(each, [(0, length - len(each)), *other_axes], mode) for each in arrays])


def pad_episodes(episodes: Iterable[Any], observation_space: Any) -> dict[str, np.ndarray]:
    """The fields of `Trajectories` for `episodes`; see `Trajectories.from_episodes`."""
    if isinstance(episodes, Mapping | str) or not isinstance(episodes, Iterable):
        raise TypeError(
            "episodes must be a list of episodes or a Minari dataset, "
            f"but is a {type(episodes).__name__}"
        )
    if observation_space is None:
        observation_space = getattr(episodes, "observation_space", None)
    encoder = None
    if observation_space is not None:
        from jaxrl_bmdp.core.observations import ObservationEncoder  # It imports gymnasium.

        encoder = ObservationEncoder(observation_space)
    logs: list[dict[str, np.ndarray]] = []
    for index, episode in enumerate(episodes):
        try:
            logs.append(_read_episode(episode, encoder))
            shape, first_shape = (logs[each]["observations"].shape[1:] for each in (index, 0))
            if shape != first_shape:
                raise ValueError(f"observations have shape {shape}, but {first_shape} in episode 0")
        except ValueError as error:
            raise ValueError(f"episode {index}: {error}") from None
    if not logs:
        raise ValueError("episodes is empty")
    first_action = int(getattr(getattr(episodes, "action_space", None), "start", 0))
    return {
        "observations": _stack_padded([log["observations"] for log in logs], "edge"),
        "actions": _stack_padded([log["actions"] - first_action for log in logs], "constant"),
        "rewards": _stack_padded([log["rewards"] for log in logs], "constant"),
        "terminated": _stack_padded([log["terminations"] != 0 for log in logs], "edge"),
        "lengths": np.array([len(log["actions"]) for log in logs], np.int32),
    }
