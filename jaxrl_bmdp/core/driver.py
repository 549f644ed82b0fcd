"""The driver, which runs an algorithm's `init` and `step` to completion."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol, TypedDict

import jax
import numpy as np
from jax import Array

from jaxrl_bmdp._utils.compilation import pin_snapshot
from jaxrl_bmdp._utils.control_flow import call_unbatched, is_traced
from jaxrl_bmdp._utils.meshes import call_under_mesh, uncommit_arrays
from jaxrl_bmdp._utils.progress import open_progress_bar
from jaxrl_bmdp._utils.user_code import contains_user_code, take_snapshot
from jaxrl_bmdp.core.memory import check_memory, count_words
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.results import Result, State
from jaxrl_bmdp.core.sharding import Devices, replicate_tree, split_episodes
from jaxrl_bmdp.core.validation import check_env, check_key
from jaxrl_bmdp.io.archive import PathLike
from jaxrl_bmdp.io.checkpoints import Checkpoint

type Callback = Callable[[dict[str, Any]], None]


class Algorithm[S: State, R: Result](Protocol):
    """A learner's settings, as a pytree with static sizes, and its compiled methods.

    `init` and `step` return states of identical shapes and types, whatever the layer. `step`
    adds one to `state.step`, and counts its episodes in `state.episodes`.

    An algorithm may also have `is_finished(state)`, which returns a boolean array and ends the run
    early. `num_steps` is then an upper bound. In a plain call, `step` may return larger arrays.
    """

    def num_steps(self, env: Environment) -> int:
        """The number of calls of `step`."""

    def init(self, key: Array, env: Environment) -> S:
        """The state before any episode."""

    def step(self, state: S, env: Environment) -> S:
        """Collects, fits and composes once."""

    def metrics(self, state: S) -> dict[str, Array]:
        """Scalars that describe the latest step."""

    def result(self, state: S, env: Environment) -> R:
        """What the learner returns."""


class RunOptions(TypedDict, total=False):
    """Options that every learner takes, for plain calls. None of them changes the result.

    Under `jit` or `vmap` the first two do nothing, and the last two are refused.

    Attributes:
        progress: Whether to show a progress bar. By default, only in terminals and notebooks.
        callback: Called after each step with a dict of Python numbers, for your own logger. It
            holds `step`, `episodes` so far, and the algorithm's own metrics.
        checkpoint: A file in which to keep the run's state. If it exists, the run resumes from it.
        devices: Devices over which to split each batch of episodes, such as `jax.devices()`.
    """

    progress: bool | None
    callback: Callback | None
    checkpoint: PathLike | None
    devices: Devices | None


def _is_finished[S: State](algorithm: Algorithm[S, Any], state: S) -> Array | bool:
    return algorithm.is_finished(state) if hasattr(algorithm, "is_finished") else False


def _run_traced[S: State, R: Result](algorithm: Algorithm[S, R], state: S, env: Environment) -> R:
    num_steps = algorithm.num_steps(env)

    def run_until_finished() -> S:
        return jax.lax.while_loop(
            lambda state: (state.step < num_steps) & ~_is_finished(algorithm, state),
            lambda state: algorithm.step(state, env),
            state,
        )

    if hasattr(algorithm, "is_finished"):
        last = call_unbatched(run_until_finished)
    else:
        last = jax.lax.fori_loop(0, num_steps, lambda _, state: algorithm.step(state, env), state)
    return algorithm.result(last, env)


def run[S: State, R: Result](
    algorithm: Algorithm[S, R],
    key: Array,
    env: Environment,
    *,
    progress: bool | None = None,
    callback: Callback | None = None,
    checkpoint: PathLike | None = None,
    devices: Devices | None = None,
) -> R:
    """Runs `algorithm`: as one traced loop under `jit` or `vmap`, and otherwise on the host.

    Both ways give the same result. On the host, bad data from `env` raises `ValueError`. For the
    options, see `RunOptions`.
    """
    env, key = check_env(env), check_key(key)
    if devices is not None:
        algorithm, key, env = uncommit_arrays((algorithm, key, env))
    num_steps = algorithm.num_steps(env)
    # One snapshot serves the whole run. A user's algorithm is compiled with plain `jax.jit`.
    with_snapshot = pin_snapshot(
        take_snapshot((algorithm, env)), applies_to_jax_jit=contains_user_code(type(algorithm))
    )
    init, step = with_snapshot(algorithm.init), with_snapshot(algorithm.step)
    # A step holds the state before it and the state after it.
    word_count = 2 * count_words(jax.eval_shape(lambda key: init(key, env), key))
    advice = "lower the horizon, num_states or the budget, or shrink the observations"
    check_memory(word_count, advice, key, env, algorithm)
    state = init(key, env)
    if is_traced((state, env, algorithm)):
        if checkpoint is not None:
            raise ValueError("checkpoint needs a plain call; drop it under jit or vmap")
        if devices is not None:
            raise ValueError("devices needs a plain call; put split_episodes(devices) around jit")
        return call_under_mesh(with_snapshot(_run_traced), algorithm, state, env)

    checkpoint_file: Checkpoint[S] | None = None
    if checkpoint is not None:
        checkpoint_file = Checkpoint(checkpoint, algorithm, key, env)
        state = checkpoint_file.resume(state)
    total = None if hasattr(algorithm, "is_finished") else num_steps
    with contextlib.ExitStack() as stack:
        stack.enter_context(split_episodes(devices))
        bar = open_progress_bar(type(algorithm).__name__, int(state.step), total, progress)
        report_progress = stack.enter_context(bar)
        if checkpoint_file is not None:
            stack.callback(lambda: checkpoint_file.write(state))
        state = replicate_tree(state)
        for _ in range(int(state.step), num_steps):
            if _is_finished(algorithm, state):
                break
            next_state = replicate_tree(step(state, env))
            next_state.status.raise_on_bad_input()
            state = next_state
            report_progress(f"{int(state.episodes):,} episodes")
            if checkpoint_file is not None:
                checkpoint_file.write_if_due(state)
            if callback is not None:
                totals = {"step": state.step, "episodes": state.episodes}
                metrics = algorithm.metrics(state) | totals
                callback({name: np.asarray(value).item() for name, value in metrics.items()})
        return replicate_tree(with_snapshot(algorithm.result)(state, env))
