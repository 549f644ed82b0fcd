"""How a Gymnasium simulator is seeded, and whether its seed determines its episodes."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from jaxrl_bmdp.envs.adapters.introspection import find_referenced_objects

MAX_CHECK_SIMULATORS = 4
_SEED_BITS = range(64, 15, -1)
_CHECK_STEPS = 1000
_MAX_CHECK_EPISODES = 48

type StepOutputs = tuple[bytes, bytes, bool, bool]
"""The outputs in `_OUTPUT_NAMES`, after a reset or a step. As bytes, NaNs compare equal."""

type PlayEpisode = Callable[[gymnasium.Env, int], Iterator[StepOutputs]]
"""Plays the episode of an index, with a seed and actions that depend only on that index."""

_OUTPUT_NAMES = ("observation", "reward", "termination", "truncation")


def make_nondeterminism_error(difference: str) -> ValueError:
    """The error for a simulator whose episode was not reproduced."""
    return ValueError(
        "the seed does not determine the simulator's episodes: with the same seed and actions, "
        f"{difference}. make_env must build identical simulators that share no state and "
        "draw all randomness from reset(seed=...); remove wrappers that keep statistics across "
        "episodes, such as NormalizeObservation, and generate a random map once, outside make_env"
    )


def _find_generators(roots: Iterable[Any]) -> list[Any]:
    kinds = np.random.BitGenerator, np.random.RandomState, random.Random
    return [each for each in find_referenced_objects(roots).values() if isinstance(each, kinds)]


def _reseed_generator(generator: Any, seed: int) -> None:
    """Reseeds in place. A sample of `generator` joins `seed`, so that generators stay distinct."""
    if isinstance(generator, random.Random):
        generator.seed(seed << 64 | generator.getrandbits(64))
    elif isinstance(generator, np.random.RandomState):
        # Its bit generator is reseeded separately. This discards its cached normal sample.
        generator.set_state(generator.get_state(legacy=False) | {"has_gauss": 0})
    else:
        generator.state = type(generator)([seed, generator.random_raw()]).state


class FixedResetSeed(gymnasium.Wrapper):
    """Resets with one seed, then reseeds every generator so that transitions remain random."""

    def __init__(self, env: gymnasium.Env, reset_seed: int) -> None:
        super().__init__(env)
        self._reset_seed = reset_seed
        self._generator_attributes: list[tuple[Any, str]] | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=self._reset_seed, options=options)
        if self._generator_attributes is None:
            # A search of the whole simulator can cost many resets, so only the first makes one.
            self._generator_attributes = list(self._find_generator_attributes())
        roots = (getattr(owner, name, None) for owner, name in self._generator_attributes)
        for generator in _find_generators(roots):
            _reseed_generator(generator, seed or 0)
        self.unwrapped.np_random = np.random.default_rng(seed)
        if isinstance(self.env, IsolatedRandomState):
            self.env.reseed(seed)
        return result

    def _find_generator_attributes(self) -> Iterator[tuple[Any, str]]:
        owner: Any = self
        while isinstance(owner, gymnasium.Wrapper):
            owner = owner.env
            for name, value in vars(owner).items():
                is_inner = name == "env" and isinstance(owner, gymnasium.Wrapper)
                if not is_inner and _find_generators([value]):
                    yield owner, name


def _get_global_random_states() -> tuple[Any, Any]:
    return np.random.get_state(), random.getstate()


def _set_global_random_states(states: tuple[Any, Any]) -> None:
    np.random.set_state(states[0])
    random.setstate(states[1])


class IsolatedRandomState(gymnasium.Wrapper):
    """Gives a simulator its own global generators of NumPy and `random`, seeded by `reset`."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._states = self._reset_states = _get_global_random_states()
        self._was_used = False

    @property
    def is_used(self) -> bool:
        """Whether the simulator has ever seeded or sampled either generator."""
        return self._was_used or not data_equivalence(self._states, self._reset_states, exact=True)

    def reseed(self, seed: int | None) -> None:
        """Seeds both generators."""
        self._was_used = self.is_used
        numpy_state = np.random.RandomState(np.random.MT19937(seed)).get_state()
        self._states = self._reset_states = numpy_state, random.Random(seed).getstate()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.reseed(seed)
        with self._swap_states():
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        with self._swap_states():
            return self.env.step(action)

    @contextlib.contextmanager
    def _swap_states(self) -> Iterator[None]:
        outer_states = _get_global_random_states()
        _set_global_random_states(self._states)
        try:
            yield
        finally:
            self._states = _get_global_random_states()
            _set_global_random_states(outer_states)


def find_max_seed(simulator: gymnasium.Env, action: int) -> int:
    """The largest seed of the form 2 ** n - 1, up to n = 64, that `simulator` accepts."""
    for bit_count in _SEED_BITS:
        try:
            simulator.reset(seed=2**bit_count - 1)
            simulator.step(action)
        except Exception:
            # Simulators reject a seed with many exception types. Any other failure persists.
            if bit_count == _SEED_BITS[-1]:
                raise
        else:
            break
    return 2**bit_count - 1


def record_episodes(simulator: gymnasium.Env, play_episode: PlayEpisode) -> list[list[StepOutputs]]:
    """Plays the reference episodes for `check_replays`."""
    logs: list[list[StepOutputs]] = []
    while len(logs) < MAX_CHECK_SIMULATORS or (
        len(logs) < _MAX_CHECK_EPISODES and sum(map(len, logs)) < _CHECK_STEPS
    ):
        logs.append(list(play_episode(simulator, len(logs))))
    return logs


def check_replays(
    logs: Sequence[list[StepOutputs]], replicas: Sequence[gymnasium.Env], play_episode: PlayEpisode
) -> None:
    """Raises `ValueError` unless `replicas` reproduce the episodes in `logs`.

    They replay them in reverse order, which exposes state that outlives a reset, and interleaved,
    which exposes state that simulators share.
    """
    for last_index in range(len(logs) - 1, -1, -len(replicas)):
        replays = [
            zip(logs[index], play_episode(replica, index), strict=False)
            for replica, index in zip(replicas, range(last_index, -1, -1), strict=False)
        ]
        for step, pairs in enumerate(itertools.zip_longest(*replays)):
            for pair in filter(None, pairs):
                for name, expected, actual in zip(_OUTPUT_NAMES, *pair, strict=True):
                    if expected != actual:
                        raise make_nondeterminism_error(f"the {name} differs at step {step}")
