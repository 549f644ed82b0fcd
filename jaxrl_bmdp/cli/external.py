"""Environments of other libraries, named `LIBRARY:ID` on the command line."""

import ast
import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from jaxrl_bmdp import envs
from jaxrl_bmdp._utils.extras import import_extra
from jaxrl_bmdp.cli import flags
from jaxrl_bmdp.core.protocols import Environment

_CONSTANTS = {"true": True, "false": False, "none": None}
_MINIGRID_PREFIXES = ("MiniGrid-", "BabyAI-")


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Parses `NAME=VALUE` items. A value is a Python literal, or else a string.

    >>> parse_assignments(["map_name=8x8", "is_slippery=false", "size=5"])
    {'map_name': '8x8', 'is_slippery': False, 'size': 5}
    """
    values: dict[str, Any] = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        if not (separator and name.isidentifier()):
            raise ValueError(f"--env-args takes NAME=VALUE items, but got {assignment!r}")
        values[name] = _CONSTANTS.get(text.lower(), text)
        with contextlib.suppress(ValueError, SyntaxError):
            values[name] = ast.literal_eval(text)
    return values


def make_gymnasium(
    env_id: str,
    *,
    horizon: int,
    env_args: Sequence[str] = (),
    reset_seed: int | None = None,
    fully_observed: bool = False,
    max_simulators: int | None = None,
    use_action_mask: bool = True,
) -> Environment:
    """A Gymnasium or MiniGrid environment, such as gymnasium:CliffWalking-v1."""
    gymnasium = import_extra("gymnasium", "gymnasium")
    arguments = parse_assignments(env_args)
    if fully_observed or env_id.startswith(_MINIGRID_PREFIXES):
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        minigrid = import_extra("minigrid", "minigrid")  # The import registers its ids.

    def make_simulator() -> Any:
        try:
            simulator = gymnasium.make(env_id, **arguments)
        except (gymnasium.error.Error, LookupError, AssertionError) as error:
            raise ValueError(f"gymnasium cannot make {env_id}: {error!r}") from error
        if not fully_observed:
            return simulator
        if not isinstance(simulator.unwrapped, minigrid.minigrid_env.MiniGridEnv):
            raise ValueError(f"--fully-observed needs a MiniGrid environment, not {env_id}")
        return minigrid.wrappers.FullyObsWrapper(simulator)

    return envs.from_gymnasium(
        make_simulator,
        horizon=horizon,
        reset_seed=reset_seed,
        max_simulators=max_simulators,
        use_action_mask=use_action_mask,
    )


def make_gymnax(env_id: str, *, horizon: int, env_args: Sequence[str] = ()) -> Environment:
    """A gymnax environment, such as gymnax:DeepSea-bsuite."""
    gymnax = import_extra("gymnax", "gymnax")
    arguments = parse_assignments(env_args)
    field_names = {field.name for field in dataclasses.fields(gymnax.make(env_id)[1])}
    fields = {name: arguments.pop(name) for name in field_names & arguments.keys()}
    env, params = gymnax.make(env_id, **arguments)
    return envs.from_gymnax(env, params.replace(**fields), horizon=horizon)


def make_xminigrid(
    env_id: str,
    *,
    horizon: int,
    env_args: Sequence[str] = (),
    reset_seed: int | None = None,
    fully_observed: bool = False,
) -> Environment:
    """An xminigrid environment, such as xminigrid:MiniGrid-DoorKey-5x5."""
    env, params = import_extra("xminigrid", "xminigrid").make(env_id, **parse_assignments(env_args))
    return envs.from_xminigrid(
        env, params, horizon=horizon, reset_seed=reset_seed, fully_observed=fully_observed
    )


LIBRARIES: dict[str, flags.Function] = {
    "gymnasium:ID": make_gymnasium,
    "gymnax:ID": make_gymnax,
    "xminigrid:ID": make_xminigrid,
}
