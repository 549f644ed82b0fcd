"""Gymnasium simulators on the host, presented to JAX as pure functions.

JAX may drop, repeat or reorder a callback, and learners discard unfinished episodes. The state of
an episode is therefore its history: the seed and the actions so far, which determine everything
else. Live simulators are a cache, and an episode whose simulator was evicted is replayed.
"""

import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from jaxrl_bmdp.core.memory import get_host_capacity
from jaxrl_bmdp.core.observations import ObservationEncoder
from jaxrl_bmdp.envs.adapters.introspection import count_unshared_bytes, read_resident_bytes
from jaxrl_bmdp.envs.adapters.masking import MaskedActions
from jaxrl_bmdp.envs.adapters.seeding import (
    MAX_CHECK_SIMULATORS,
    FixedResetSeed,
    IsolatedRandomState,
    StepOutputs,
    check_replays,
    find_max_seed,
    make_nondeterminism_error,
    record_episodes,
)
from jaxrl_bmdp.envs.adapters.spaces import count_actions
from jaxrl_bmdp.io.fingerprints import describe_value

SEED_WORDS = 2
_MAX_POOL_SIZE, _MAX_POOL_BYTES = 16_384, 2**30


def _close_simulators(simulators: list[gymnasium.Env]) -> None:
    """Closes and removes every simulator, even if closing one raises."""
    with contextlib.ExitStack() as stack:
        while simulators:
            stack.callback(simulators.pop().close)


def _describe_arguments(simulator: gymnasium.Env) -> str:
    spec = simulator.unwrapped.spec
    name = type(simulator.unwrapped).__name__
    return name if spec is None else spec.id + describe_value(spec.kwargs)


def _convert_reward(reward: Any) -> float:
    if isinstance(reward, float | int):
        return reward
    if np.size(reward) != 1:
        raise ValueError(f"a reward must be one number, but has shape {np.shape(reward)}")
    return np.asarray(reward).item()


class Simulators:
    """A pool of simulators. One that holds an unfinished episode is keyed by that history.

    Attributes:
        settings: What a checkpoint compares; see `io.fingerprints`.
    """

    def __init__(
        self,
        make_env: Callable[[], gymnasium.Env],
        horizon: int,
        max_simulators: int | None,
        reset_seed: int | None,
        use_action_mask: bool,
    ) -> None:
        self.horizon = horizon
        self._make_env, self._reset_seed = make_env, reset_seed
        self._use_action_mask, self._capacity = use_action_mask, 1
        self._open: list[gymnasium.Env] = []
        self._idle: list[gymnasium.Env] = []
        self._active: OrderedDict[bytes, gymnasium.Env] = OrderedDict()
        self._uses_global_generators = False
        self._arguments: str | None = None
        self._lock = threading.Lock()
        weakref.finalize(self, _close_simulators, self._open)
        try:
            self._inspect_simulators(max_simulators)
        except BaseException:
            self.close()
            raise

    def _inspect_simulators(self, max_simulators: int | None) -> None:
        """Reads the spaces and the seed range, and checks that seeds determine episodes."""
        first = self._build_simulator()
        arguments, seed = getattr(first.spec, "kwargs", None), self._reset_seed
        name = str(first if seed is None else FixedResetSeed(first, seed))
        self.settings: tuple[Any, ...] = (arguments, name, self._make_env)
        self.settings += () if seed is None else (seed,)
        self.settings += () if self._use_action_mask else ("use_action_mask=False",)
        self.num_actions = count_actions("make_env's result", first.action_space, gymnasium.spaces)
        self._first_action = int(getattr(first.action_space, "start", 0))
        self.encoder = ObservationEncoder(first.observation_space)
        isolated = IsolatedRandomState(first)
        reference = self._wrap_simulator(isolated)
        self._max_seed = find_max_seed(reference, self._first_action)
        logs = record_episodes(reference, self._play_random_episode)
        self._uses_global_generators = isolated.is_used
        self._open[0] = reference if isolated.is_used else self._wrap_simulator(first)
        self._max_simulators = 1 if max_simulators is None else max_simulators
        while len(self._open) < min(max(self._max_simulators, 2), MAX_CHECK_SIMULATORS):
            # Other threads can inflate one measurement, so the smallest counts.
            affordable_count = self._add_replica()
            self._max_simulators = max_simulators or max(self._max_simulators, affordable_count)
        check_replays(logs, self._open[1:], self._play_random_episode)
        while len(self._open) > self._max_simulators:
            self._open.pop().close()
        self._idle += self._open

    def _add_replica(self) -> int:
        """Opens and resets a simulator. Returns how many of its size fit in the pool's memory."""
        first, resident_bytes = self._open[0], read_resident_bytes()
        replica = self._open_simulator()
        if replica.unwrapped is first.unwrapped:
            self._open.pop()
            raise ValueError("make_env must build a new simulator on every call")
        replica.reset(seed=0)
        size = max(read_resident_bytes() - resident_bytes, count_unshared_bytes(replica, first))
        return min(int(min(_MAX_POOL_BYTES, get_host_capacity() / 4) // size), _MAX_POOL_SIZE)

    def close(self) -> None:
        """Closes every simulator. Later episodes build new ones."""
        with self._lock:
            self._idle.clear()
            self._active.clear()
            _close_simulators(self._open)

    def reset(self, seeds: np.ndarray) -> np.ndarray:
        """The first observations for `[..., 2]` seeds."""
        rows = []
        with self._lock:
            self._reserve(seeds.size // SEED_WORDS)
            for seed in np.asarray(seeds).reshape(-1, SEED_WORDS):
                simulator = self._acquire()
                rows.append(self._reset_simulator(simulator, seed))
                self._store(seed.tobytes(), simulator)
        return self.encoder.encode_batch(rows).reshape(seeds.shape[:-1] + self.encoder.spec.shape)

    def step(
        self, histories: np.ndarray, layers: np.ndarray, obs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Takes action `layers` of each history, for any batch shape.

        An episode whose layer is the horizon or more keeps its `obs`, with reward 0 and no flag.

        Returns:
            The next observations, the rewards, and `[..., 2]` terminated and truncated.
        """
        batch_shape, obs_shape = layers.shape, obs.shape
        histories = np.asarray(histories).reshape(layers.size, -1)
        obs = np.array(obs).reshape(layers.size, *self.encoder.spec.shape)
        rewards, flags = np.zeros(layers.size, np.float32), np.zeros((layers.size, 2), bool)
        steps = [
            (index, histories[index, : SEED_WORDS + layer + 1])
            for index, layer in enumerate(np.asarray(layers).ravel().tolist())
            if layer < self.horizon
        ]
        indices, rows = [], []
        with self._lock:
            # Cached episodes go first, because a replay would evict their simulators.
            steps.sort(key=lambda step: step[1][:-1].tobytes() not in self._active)
            for index, history in steps:
                key = history.tobytes()
                simulator = self._active.pop(key[: -history.itemsize], None)
                if simulator is None:
                    simulator = self._replay(history[:-1], obs[index])
                row, rewards[index], end_flags = self._step_simulator(simulator, history[-1])
                flags[index] = end_flags
                indices.append(index)
                rows.append(row)
                if any(end_flags) or len(history) == SEED_WORDS + self.horizon:
                    self._idle.append(simulator)
                else:
                    self._store(key, simulator)
        if rows:
            obs[indices] = self.encoder.encode_batch(rows)
        return obs.reshape(obs_shape), rewards.reshape(batch_shape), flags.reshape(*batch_shape, 2)

    def _build_simulator(self) -> gymnasium.Env:
        simulator = self._make_env() if callable(self._make_env) else None
        if not isinstance(simulator, gymnasium.Env):
            raise TypeError(
                "make_env must be a function that builds one gymnasium.Env, "
                "such as lambda: gymnasium.make(name)"
            )
        self._open.append(simulator)
        arguments = _describe_arguments(simulator)
        self._arguments = self._arguments or arguments
        if arguments != self._arguments:
            raise make_nondeterminism_error(
                f"make_env built {self._arguments} and later {arguments}"
            )
        return simulator

    def _wrap_simulator(self, simulator: gymnasium.Env) -> gymnasium.Env:
        if self._reset_seed is not None:
            simulator = FixedResetSeed(simulator, self._reset_seed)
        return MaskedActions(simulator) if self._use_action_mask else simulator

    def _open_simulator(self) -> gymnasium.Env:
        simulator = self._build_simulator()
        if self._uses_global_generators:
            simulator = IsolatedRandomState(simulator)
        self._open[-1] = self._wrap_simulator(simulator)
        return self._open[-1]

    def _reserve(self, count: int) -> None:
        self._capacity = min(max(self._capacity, count), self._max_simulators)

    def _acquire(self) -> gymnasium.Env:
        """An idle simulator, or at capacity the least recently used one, or else a new one."""
        if self._idle:
            return self._idle.pop()
        if len(self._active) >= self._capacity:
            return self._active.popitem(last=False)[1]
        return self._open_simulator()

    def _store(self, key: bytes, simulator: gymnasium.Env) -> None:
        if self._active.setdefault(key, simulator) is not simulator:
            self._idle.append(simulator)

    def _replay(self, history: np.ndarray, expected_obs: np.ndarray) -> gymnasium.Env:
        self._reserve(self._capacity + 1)
        simulator = self._acquire()
        row = self._reset_simulator(simulator, history[:SEED_WORDS])
        for action in history[SEED_WORDS:]:
            row = self._step_simulator(simulator, action)[0]
        if self.encoder.encode_batch([row]).tobytes() != expected_obs.tobytes():
            step = len(history) - SEED_WORDS
            raise make_nondeterminism_error(f"the observation differs at step {step}")
        return simulator

    def _play_random_episode(self, simulator: gymnasium.Env, index: int) -> Iterator[StepOutputs]:
        generator = np.random.default_rng(index)
        row = self._reset_simulator(simulator, generator.integers(2**32, size=SEED_WORDS))
        yield self.encoder.encode_batch([row]).tobytes(), b"", False, False
        for action in generator.integers(self.num_actions, size=self.horizon):
            row, reward, flags = self._step_simulator(simulator, action)
            yield self.encoder.encode_batch([row]).tobytes(), np.float32(reward).tobytes(), *flags
            if any(flags):
                return

    def _reset_simulator(self, simulator: gymnasium.Env, seed: np.ndarray) -> list[np.ndarray]:
        obs, _ = simulator.reset(seed=(int(seed[0]) << 32 | int(seed[1])) & self._max_seed)
        return self.encoder.copy_entries(obs)

    def _step_simulator(
        self, simulator: gymnasium.Env, action: np.integer
    ) -> tuple[list[np.ndarray], float, tuple[bool, bool]]:
        obs, reward, terminated, truncated, _ = simulator.step(int(action) + self._first_action)
        end_flags = bool(terminated), bool(truncated)
        return self.encoder.copy_entries(obs), _convert_reward(reward), end_flags
