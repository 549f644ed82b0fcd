"""The static sizes of a run: its tables, its buffer and its stages."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxrl_bmdp.core.memory import count_words
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.validation import check_size, get_observation_spec
from jaxrl_bmdp.pomdp.solve.buffer import BATCH_SIZE, MAX_TEST_EPISODES
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.solve.state import Solution

MAX_STATES = 256
MAX_SYMBOLS = 128
MAX_HORIZON = 500
MAX_TRANSITION_ENTRIES = 2**25
MAX_EPISODES = 10**9
MIN_EPISODES = 4 * BATCH_SIZE

_DEFAULT_SYMBOLS = 32
_DEFAULT_STATE_RANGE = 24, 72
_STEPS_PER_TRANSITION_ENTRY = 128
_SHORT_STAGES_PER_STEP = 10
_MIN_BUFFER_EPISODES = 16 * BATCH_SIZE


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The checked sizes of a run.

    Attributes:
        num_states: The most states of a selected model.
        state_capacity: The most states of a proposal, which includes the spare ones.
        symbol_count: The number of symbols.
        has_encoder: Whether observations must be mapped to symbols.
        buffer_capacity: The number of episodes that are kept.
        stage_batches: The number of batches in each stage. The last stage is the test.
    """

    num_states: int
    state_capacity: int
    symbol_count: int
    has_encoder: bool
    buffer_capacity: int
    stage_batches: tuple[int, ...]


def _check_range(name: str, value: int, minimum: int, maximum: int) -> int:
    if (value := check_size(name, value, minimum)) > maximum:
        raise ValueError(f"{name} is {value:,}, but pomdp.solve takes at most {maximum:,}")
    return value


def is_scalar_integer(spec: jax.ShapeDtypeStruct) -> bool:
    """Whether an observation like `spec` is one integer."""
    return spec.size == 1 and jnp.issubdtype(spec.dtype, jnp.integer)


def _choose_symbols(
    env: Environment, num_observations: int | None, warm_start: Solution | None
) -> tuple[bool, int]:
    """Whether observations need an encoder, and the number of symbols."""
    if warm_start is not None:
        count = warm_start.model.num_observations - warm_start.buffer.can_end
        if num_observations not in (None, count):
            raise ValueError(
                f"num_observations is {num_observations}, but warm_start has {count}; leave it out"
            )
        return warm_start.encoder is not None, count
    is_integer = is_scalar_integer(get_observation_spec(env))
    if num_observations is None and is_integer:
        num_observations = getattr(env, "num_observations", None)
    if num_observations is None:
        return True, _DEFAULT_SYMBOLS
    minimum = 1 if is_integer else 2
    return not is_integer, _check_range("num_observations", num_observations, minimum, MAX_SYMBOLS)


def _list_stage_batches(
    batch_count: int, earlier_count: int, horizon: int, max_stage: int, config: SolveConfig
) -> tuple[int, ...]:
    """Stages of a fifth of the episodes so far, from a size that is less for a longer horizon."""
    test_count = min(config.test_fraction * batch_count, MAX_TEST_EPISODES / BATCH_SIZE)
    stages = [max(min(int(test_count), max_stage), 1)]
    while remaining := batch_count - sum(stages):
        size = (earlier_count + sum(stages[:-1])) // 5
        size = min(max(size, batch_count // (_SHORT_STAGES_PER_STEP * horizon), 2), max_stage)
        stages.insert(-1, size if remaining >= 1.5 * size else remaining)
    return tuple(stages)


def compute_sizes(
    env: Environment,
    episodes: int,
    num_states: int | None,
    num_observations: int | None,
    warm_start: Solution | None,
    config: SolveConfig,
) -> Sizes:
    """Fills in the defaults, and refuses sizes past the limits."""
    spec = get_observation_spec(env)
    horizon = _check_range("env.horizon", env.horizon, 1, MAX_HORIZON)
    batch_count = _check_range("episodes", episodes, MIN_EPISODES, MAX_EPISODES) // BATCH_SIZE
    earlier_count = 0 if warm_start is None else warm_start.buffer.capacity // BATCH_SIZE
    total_episodes = (batch_count + earlier_count) * BATCH_SIZE

    has_encoder, symbol_count = _choose_symbols(env, num_observations, warm_start)
    min_states = (
        1 if warm_start is None else warm_start.model.num_states - warm_start.buffer.can_end
    )
    if num_states is None:
        entry_count = total_episodes * horizon // (_STEPS_PER_TRANSITION_ENTRY * env.num_actions)
        low, high = _DEFAULT_STATE_RANGE
        supported = max(math.isqrt(entry_count) // 12 * 12, 0 if has_encoder else symbol_count)
        num_states = max(min(supported, high), low, min_states)
    num_states = _check_range("num_states", num_states, min_states, MAX_STATES)
    state_capacity = num_states + max(num_states // 3, min(num_states, 8))
    if (entry_count := horizon * env.num_actions * state_capacity**2) > MAX_TRANSITION_ENTRIES:
        raise ValueError(
            f"the transition table needs {entry_count:,} entries, but pomdp.solve takes at most "
            f"{MAX_TRANSITION_ENTRIES:,}; lower num_states ({num_states}), env.horizon or "
            "env.num_actions"
        )

    episode_words = (horizon + 1) * (count_words(spec) + 4)
    max_episodes = max(int(config.buffer_words // episode_words), _MIN_BUFFER_EPISODES)
    stages = _list_stage_batches(
        batch_count, earlier_count, horizon, max_episodes // (4 * BATCH_SIZE), config
    )
    capacity = min(total_episodes, max_episodes)
    return Sizes(num_states, state_capacity, symbol_count, has_encoder, capacity, stages)
