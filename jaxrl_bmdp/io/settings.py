"""The settings of a run, as descriptions under stable dotted names, which checkpoints compare."""

import dataclasses
import functools
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.user_code import compute_digest
from jaxrl_bmdp.io.archive import to_numpy
from jaxrl_bmdp.io.fingerprints import describe_class, describe_value, strip_code_hashes
from jaxrl_bmdp.io.tags import get_field_names, get_stored_fields

SOFTWARE = "software"
_ENV_PROGRAM = "env's reset and step"


@functools.cache
def _describe_software() -> str:
    """Lists the software on which code hashes and lowered programs depend."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    source_hash = compute_digest(b"".join(path.read_bytes() for path in sources))
    python = "Python {}.{}".format(*sys.version_info)
    libraries = (f"{name} {version(name)}" for name in ("jax", "flax", "optax"))
    return ", ".join((f"jaxrl-bmdp {source_hash}", python, *libraries))


def _hash_env_program(env: Any, key: Array) -> str:
    """Hashes the lowered program of `reset` and `step`, with the constants that it captures."""

    def step(env: Any, key: Array, action: Array) -> Any:
        obs, state = env.reset(key)
        return obs, env.step(key, state, action)

    jitted: Any = jit(step)
    return compute_digest(jitted.lower(env, key, jnp.int32(0)).as_text().encode())


def _is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def get_field_prefix(name: str) -> str:
    """Returns the prefix of the names of the fields of the setting `name`."""
    return "" if name == "algorithm" else f"{name}."


def _describe_fields(value: Any, name: str) -> dict[str, str]:
    """Describes each field of nested dataclasses under its dotted stored name."""
    if not _is_dataclass_instance(value):
        return {name: describe_value(value, with_code=True)}
    settings = {name: describe_class(type(value))}
    for field_name, field in get_stored_fields(value).items():
        settings |= _describe_fields(field, get_field_prefix(name) + field_name)
    return settings


def describe_defaults(value: Any, name: str = "algorithm") -> dict[str, str]:
    """Describes the declared defaults of the fields of nested dataclasses, by dotted name."""
    if not _is_dataclass_instance(value):
        return {}
    defaults: dict[str, str] = {}
    for field_name, stored_name in get_field_names(type(value)).items():
        path = get_field_prefix(name) + stored_name
        defaults |= describe_defaults(getattr(value, field_name), path)
        default = value.__dataclass_fields__[field_name].default
        if default is not dataclasses.MISSING:
            defaults |= _describe_fields(default, path)
    return defaults


def describe_settings(algorithm: Any, key: Array, env: Any) -> dict[str, str]:
    """Describes everything that determines the result of a run."""
    return {
        "jax_enable_x64": repr(jax.config.values["jax_enable_x64"]),
        "env.horizon": repr(env.horizon),
        "env.num_actions": repr(env.num_actions),
        **_describe_fields(algorithm, "algorithm"),
        "key": repr(to_numpy(key).tolist()),
        **_describe_fields(env, "env"),
        _ENV_PROGRAM: _hash_env_program(env, key),
        SOFTWARE: _describe_software(),
    }


def get_portable_settings(settings: dict[str, str]) -> dict[str, str]:
    """Returns the part of `settings` that is comparable across software versions."""
    names = (name for name in settings if name not in (SOFTWARE, _ENV_PROGRAM))
    return {name: strip_code_hashes(settings[name]) for name in names}
