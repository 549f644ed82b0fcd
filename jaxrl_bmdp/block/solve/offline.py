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
from jaxrl_bmdp._utils.control_flow import (
    call_unbatched,
    get_namespace,
    is_staging,
    is_traced,
    run_while,
    to_host,
)
from jaxrl_bmdp.block.solve.assessment import estimate_bounds
from jaxrl_bmdp.block.solve.collection import Collection
from jaxrl_bmdp.block.solve.config import SolveConfig
from jaxrl_bmdp.block.solve.learning import learn_from_buffer
from jaxrl_bmdp.block.solve.settings import SolveSettings
from jaxrl_bmdp.block.solve.solution import Solution
from jaxrl_bmdp.block.solve.stage import close_collection, open_collection
from jaxrl_bmdp.block.solve.state import SolveState
from jaxrl_bmdp.block.solve.summary import build_solution
from jaxrl_bmdp.core.memory import check_memory, count_words
from jaxrl_bmdp.core.status import Code
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.core.validation import check_index, check_key, check_size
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
            "episode 0; use Trajectories.from_episodes for episodes of different lengths"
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
    ends = {}
    for name, shape in (("terminated", actions.shape), ("lengths", (count,))):
        if (value := getattr(trajectories, name, None)) is not None:
            ends[name] = _convert_array(name, value)
            if ends[name].shape != shape:
                raise ValueError(
                    f"trajectories.{name} must have shape {shape}, but has {ends[name].shape}"
                )
    if "lengths" in ends:
        check_index("trajectories.lengths - 1", ends["lengths"] - 1, horizon)
    # Padding may hold anything.
    is_played = to_host(Trajectories(observations, actions, rewards, **ends).is_played)
    xp = get_namespace((arrays, is_played))
    is_observed = xp.pad(is_played, ((0, 0), (1, 0)), constant_values=True)
    is_observed = is_observed.reshape(count, horizon + 1, *[1] * (observations.ndim - 2))
    observations, actions, rewards = (
        xp.where(mask, array, xp.zeros((), array.dtype))
        for mask, array in zip((is_observed, is_played, is_played), arrays.values(), strict=True)
    )
    if not is_traced((arrays, is_played)):
        is_action = np.isin(actions, np.arange(num_actions))
        _check_values("actions", actions, is_action, f"an integer from 0 to {num_actions - 1}")
        for name, array in (("observations", observations), ("rewards", rewards)):
            limits = np.iinfo("i4") if array.dtype.kind == "i" else np.finfo("f4")
            limit = np.iinfo("u4").max if array.dtype.kind == "u" else float(limits.max)
            _check_values(name, array, np.abs(array) <= np.float64(limit), "finite in 32 bits")
    steps = (jnp.asarray(observations), jnp.int32(actions), jnp.float32(rewards))
    return Trajectories(*steps, **ends)


@jit(static_argnames="num_actions", donate_argnames="collection")
def _store_trajectories(
    collection: Collection, trajectories: Trajectories, num_actions: int
) -> tuple[Collection, Array]:
    """Pads the episodes to the buffer's horizon. Also returns the layers of invalid actions."""
    extra = collection.buffer.episodes.actions.shape[1] - trajectories.actions.shape[1]
    steps = trajectories.replace(lengths=None, terminated=trajectories.is_terminal)
    padded = jax.tree.map(
        lambda leaf: jnp.pad(leaf, [(0, extra * (axis == 1)) for axis in range(leaf.ndim)]), steps
    )
    padded = padded.replace(lengths=trajectories.is_played.sum(1, dtype=jnp.int32))
    is_invalid = ((padded.actions < 0) | (padded.actions >= num_actions)).any(0)
    return collection.add_episodes(padded), is_invalid


def _truncate_solution(solution: Solution, horizon: int) -> Solution:
    """The first `horizon` layers of `solution`."""
    model, counts = solution.cover.model, solution.counts

    def cut_layers[T](tables: T, *names: str) -> T:
        return tables.replace(**{name: getattr(tables, name)[:horizon] for name in names})  # type: ignore[attr-defined]

    return solution.replace(
        policy=cut_layers(solution.policy, "actions"),
        cover=solution.cover.replace(
            model=cut_layers(model, "probabilities", "rewards", "reward_weights"),
            layer_codes=solution.cover.layer_codes[: horizon + 1],
        ),
        diagnostics=jax.tree.map(lambda leaf: leaf[:horizon], solution.diagnostics),
        counts=cut_layers(counts, "counts", "reward_means", "reward_scatter"),
    )


def solve_offline(
    key: Array,
    trajectories: Trajectories,
    *,
    num_actions: int,
    horizon: int | None = None,
    num_states: int | None = None,
    objective: Objective | None = None,
    decoder: nn.Module | None = None,
    optimizer: optax.GradientTransformation | None = None,
    config: SolveConfig | None = None,
) -> Solution:
    """Learns what `solve` does from logged episodes. The result's `episodes` is 0.

    The policy keeps to actions that the data show. The status is `UNCERTAIN` if an action that they
    lack might be much better. No episode measures the policy, so `value_bounds` are estimates.
    Actions must not have depended on distractors or on hidden state.

    Args:
        trajectories: Episodes from `rollout` or `Trajectories.from_episodes`.
        horizon: The number of actions to plan for. By default it is that of `trajectories`. For
            the other arguments, see `solve`.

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
    (count, logged_horizon), observations = trajectories.actions.shape, trajectories.observations
    horizon = logged_horizon if horizon is None else check_size("horizon", horizon)
    # Every logged layer informs the shared dynamics, and the rewards of the first ones count.
    weights: Any = np.float32(np.arange(max(horizon, logged_horizon)) < horizon)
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
    can_grow = not (is_traced((key, trajectories, settings)) or is_staging())
    sizes = settings.get_table_sizes(spec, len(weights), num_actions, 0 if can_grow else None)
    state = settings.create_state(key, sizes, count + -count % CHUNK_SIZE)
    added, is_invalid = _store_trajectories(open_collection(state), trajectories, num_actions)
    state, is_invalid = close_collection(state, added), to_host(is_invalid)
    input_status = state.status.flag(is_invalid.any(), Code.INVALID_ACTION, is_invalid.argmax())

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
            needs_training=trains,
            next_training=state.episodes,
            next_fit=state.episodes,
            is_confirming=np.False_,
            is_last=np.True_,
        )
        state = state.replace(status=input_status, schedule=schedule)
        return learn_from_buffer(settings, state, weights).replace(step=state.step + 1)

    run_fits = partial(run_while, is_improving, improve, state)
    with np.errstate(all="ignore"):  # The bounds of an empty model are infinite.
        state = run_fits() if can_grow else call_unbatched(run_fits)
    outcome, bounds = state.schedule.outcome, estimate_bounds(state.assessment)
    excess = get_namespace(state).where(outcome.is_misspecified, np.float32(np.inf), np.float32(0))
    state = state.replace(
        episodes=0 * state.episodes,
        status=outcome.replace(is_offline=True),
        schedule=state.schedule.replace(is_finished=np.True_),
        bounds=bounds.replace(optimum=bounds.optimum + excess, regret=bounds.regret + excess),
    )
    solution = build_solution(state, settings.num_states, weights)
    return _truncate_solution(solution, horizon) if horizon < logged_horizon else solution
