"""`solve_offline`: the learning half of `solve`, on logged episodes."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.control_flow import call_unbatched, is_traced, run_while
from jaxrl_bmdp.block.solve.buffer import EncodedEpisodes
from jaxrl_bmdp.block.solve.config import SolveConfig
from jaxrl_bmdp.block.solve.learning import learn_from_buffer
from jaxrl_bmdp.block.solve.settings import SolveSettings
from jaxrl_bmdp.block.solve.solution import Solution
from jaxrl_bmdp.block.solve.stage import store_episodes
from jaxrl_bmdp.block.solve.state import SolveState
from jaxrl_bmdp.block.solve.summary import build_solution
from jaxrl_bmdp.core.memory import check_memory, count_words
from jaxrl_bmdp.core.status import Code, Status
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.core.validation import check_key, check_size
from jaxrl_bmdp.representation.features import CHUNK_SIZE
from jaxrl_bmdp.representation.objectives import Objective

_MAX_FITS = 24
_COPIES = 6  # About how often a fit holds the observations at once.


def _convert_array(name: str, value: Any) -> Any:
    if is_traced(value) or isinstance(value, Array):
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        shapes = [np.shape(episode) for episode in value]
        index = next(index for index, shape in enumerate(shapes) if shape != shapes[0])
        raise ValueError(
            f"trajectories.{name} has shape {shapes[index]} in episode {index}, but {shapes[0]} in "
            "episode 0; repeat the last observation of a shorter episode, with reward 0"
        ) from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"trajectories.{name} must hold real numbers, but has dtype {array.dtype}")
    return array


def _check_values(name: str, array: Any, is_valid: np.ndarray, requirement: str) -> None:
    if not is_valid.all():
        index = tuple(np.argwhere(~is_valid)[0].tolist())
        raise ValueError(
            f"trajectories.{name} must be {requirement}, but is {array[index]} in episode "
            f"{index[0]}, at step {index[1]}"
        )


def check_trajectories(trajectories: Any, num_actions: int) -> Trajectories:
    """Returns `trajectories` as JAX arrays, if they are whole episodes with valid values."""
    names = ("observations", "actions", "rewards")
    if missing := [name for name in names if not hasattr(trajectories, name)]:
        raise TypeError(
            f"trajectories ({type(trajectories).__name__}) lacks `{missing[0]}`; "
            "pass jaxrl_bmdp.Trajectories(observations, actions, rewards)"
        )
    arrays = {name: _convert_array(name, getattr(trajectories, name)) for name in names}
    observations, actions, rewards = arrays.values()
    if actions.ndim != 2 or 0 in actions.shape:
        raise ValueError(
            f"trajectories.actions must have shape [episodes, horizon], but has {actions.shape}"
        )
    count, horizon = actions.shape
    if rewards.shape != actions.shape:
        raise ValueError(
            f"trajectories.rewards must have the shape of the actions, {actions.shape}, but has "
            f"{rewards.shape}"
        )
    if observations.shape[:2] != (count, horizon + 1):
        raise ValueError(
            f"trajectories.observations must start with shape {(count, horizon + 1)}, one more in "
            f"each episode than actions, but has {observations.shape}"
        )
    if not is_traced(arrays):
        observations, actions, rewards = map(np.asarray, arrays.values())
        is_action = np.isin(actions, np.arange(num_actions))
        _check_values("actions", actions, is_action, f"an integer from 0 to {num_actions - 1}")
        for name, array in (("observations", observations), ("rewards", rewards)):
            limits = np.iinfo("i4") if array.dtype.kind == "i" else np.finfo("f4")
            limit = np.iinfo("u4").max if array.dtype.kind == "u" else float(limits.max)
            _check_values(name, array, np.abs(array) <= np.float64(limit), "finite in 32 bits")
    return Trajectories(jnp.asarray(observations), jnp.int32(actions), jnp.float32(rewards))


@jit
def _store_trajectories(state: SolveState, trajectories: Trajectories) -> SolveState:
    codes = jnp.zeros(trajectories.observations.shape[:2], jnp.int32)
    actions = trajectories.actions
    is_invalid = ((actions < 0) | (actions >= state.tables.counts.num_actions)).any(0)
    state = state.replace(
        status=state.status.flag(is_invalid.any(), Code.INVALID_ACTION, is_invalid.argmax())
    )
    return store_episodes(state, trajectories, EncodedEpisodes.create(trajectories, codes))


def solve_offline(
    key: Array,
    trajectories: Trajectories,
    *,
    num_actions: int,
    num_states: int | None = None,
    objective: Objective | None = None,
    decoder: nn.Module | None = None,
    optimizer: optax.GradientTransformation | None = None,
    config: SolveConfig | None = None,
) -> Solution:
    """Learns what `solve` does from logged episodes. The result's `episodes` is 0.

    The policy keeps to actions that the data show. The status is `UNCERTAIN` if an action that they
    lack might be much better. Actions must not have depended on distractors or on hidden state.

    Args:
        trajectories: `observations` `[B, H + 1, ...]`, `actions` `[B, H]` and `rewards` `[B, H]`,
            as `rollout` returns them. For the other arguments, see `solve`.

    >>> import jaxrl_bmdp as jb
    >>> env = jb.envs.tabular(jb.envs.twins(jax.random.key(0)))
    >>> logged = jb.rollout(jax.random.key(1), env, jb.Uniform(2), episodes=500)
    >>> solution = jb.solve_offline(jax.random.key(2), logged, num_actions=2)
    >>> float(jb.evaluate(jax.random.key(3), env, solution.policy).mean_return)
    1.0
    """
    key, num_actions = check_key(key), check_size("num_actions", num_actions)
    trajectories = check_trajectories(trajectories, num_actions)
    check_memory(_COPIES * count_words(trajectories), "pass fewer trajectories", key, trajectories)
    (count, horizon), observations = trajectories.actions.shape, trajectories.observations
    spec = jax.ShapeDtypeStruct(observations.shape[2:], observations.dtype)
    settings = SolveSettings(
        num_states=num_states,
        episodes=count,
        decoder=decoder,
        optimizer=optimizer,
        proposals=objective is None,
        config=config or SolveConfig(),
        objective=objective,
    ).check_options(spec)
    can_grow = not is_traced((key, trajectories, jax.device_put(0)))
    sizes = settings.get_table_sizes(spec, horizon, num_actions, can_grow)
    state = settings.create_state(key, sizes, count + -count % CHUNK_SIZE, can_grow)
    state = _store_trajectories(state, trajectories)
    input_status: Status = state.status

    def is_improving(state: SolveState) -> Array:
        schedule = state.schedule
        is_untrained = schedule.needs_training & (schedule.training_count == 0)
        return (state.step == 0) | (
            ((schedule.code_gain > 0) | is_untrained) & (state.step < _MAX_FITS)
        )

    def improve(state: SolveState) -> SolveState:
        # The network is trained once, when the observations alone give no more codes.
        schedule = state.schedule
        trains = (
            schedule.needs_training & (schedule.code_gain <= 0) & (schedule.training_count == 0)
        )
        schedule = schedule.replace(
            needs_training=trains, next_training=state.episodes, is_confirming=jnp.bool(False)
        )
        state = learn_from_buffer(
            settings, state.replace(status=input_status, schedule=schedule), 1.0, True
        )
        return state.replace(step=state.step + 1)

    run_fits = partial(run_while, is_improving, improve, state)
    state = run_fits() if can_grow else call_unbatched(run_fits)
    return build_solution(state.replace(episodes=0 * state.episodes), settings.num_states, 1.0)
