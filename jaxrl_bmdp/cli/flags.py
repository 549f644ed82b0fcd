"""Generates flags from the keyword arguments of functions, so that the two stay consistent."""

import argparse
import functools
import inspect
import re
import textwrap
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxrl_bmdp.core.driver import RunOptions

type Function = Callable[..., Any]

_RUN_OPTIONS = RunOptions.__optional_keys__
_ARGUMENT_SETTINGS: dict[Any, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    int: {"type": int, "metavar": "INT"},
    float: {"type": float, "metavar": "FLOAT"},
    str: {"metavar": "TEXT"},
    Sequence[str]: {"nargs": "+", "metavar": "TEXT"},
    Sequence[int]: {"nargs": "+", "type": int, "metavar": "INT"},
}


class Option(NamedTuple):
    """A keyword argument that has a flag.

    Attributes:
        settings: Keyword arguments for `add_argument`.
        default: None if the function chooses the value, or if the argument is required.
    """

    name: str
    settings: dict[str, Any]
    default: Any
    is_required: bool

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def usage(self) -> str:
        """The flag and its default, or else the type of its value."""
        is_printable = type(self.default) in (int, float, str)
        value = self.default if is_printable else self.settings.get("metavar")
        return self.flag if value is None else f"{self.flag}={value}"


def _get_argument_settings(annotation: Any) -> dict[str, Any] | None:
    if isinstance(annotation, typing.TypeAliasType):
        return _get_argument_settings(annotation.__value__)
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return {"choices": members}
    if origin is types.UnionType:
        return next(filter(None, map(_get_argument_settings, members)), None)
    return _ARGUMENT_SETTINGS.get(annotation)


def _get_option_classes(function: Function) -> tuple[type, ...]:
    """The `TypedDict` that describes the `**options` of `function`, if there is one."""
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    annotations = (each.annotation for each in parameters if each.kind is each.VAR_KEYWORD)
    return typing.get_args(next(annotations, None))


def _iterate_keywords(function: Function) -> Iterator[tuple[str, Any, Any]]:
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            yield name, parameter.annotation, parameter.default
    for options in _get_option_classes(function):
        hints = typing.get_type_hints(options).items()
        yield from ((name, hint, None) for name, hint in hints if name not in _RUN_OPTIONS)


def get_options(function: Function) -> list[Option]:
    """The keyword arguments of `function` that are numbers, booleans or strings.

    Give a required argument its default with `functools.partial`.

    >>> type Size = int
    >>> def make_env(key, *, size: Size = 3, dense: bool = False, emission: object = None): ...
    >>> [option.usage for option in get_options(make_env)]
    ['--size=3', '--dense']
    """
    options = []
    for name, annotation, default in _iterate_keywords(function):
        if settings := _get_argument_settings(annotation):
            is_required = default is inspect.Parameter.empty
            options.append(Option(name, settings, None if is_required else default, is_required))
    return options


def get_summary(function: Function) -> str:
    """The first line of the docstring of `function`, which may be a `functools.partial`."""
    return (inspect.getdoc(getattr(function, "func", function)) or "").partition("\n")[0]


def _format_help(function: Function, option: Option) -> str:
    """The entry for `option` in the docstring of `function`, or of its `**options` class."""
    documented = (getattr(function, "func", function), *_get_option_classes(function))
    text = "\n".join(inspect.getdoc(each) or "" for each in documented)
    entry = re.search(rf"^ {{4}}{option.name}: (.*(?:\n {{8}}.*)*)", text, re.MULTILINE)
    description = entry[1].replace("%", "%%").replace("`", "") if entry else ""
    return description if option.default is None else f"{description} Default: {option.default}."


def _add_flag(group: Any, parser: argparse.ArgumentParser, option: Option, text: str) -> None:
    """Adds `option` unless the parser has it: one flag then serves every function that takes it."""
    if parser.get_default(option.name) is not argparse.SUPPRESS:
        group.add_argument(option.flag, default=argparse.SUPPRESS, help=text, **option.settings)


def add_options(parser: argparse.ArgumentParser, function: Function) -> None:
    """Adds a flag for each of the options of `function`. `get_given_options` reads them."""
    group = parser.add_argument_group("algorithm options")
    for option in get_options(function):
        _add_flag(group, parser, option, _format_help(function, option))


def get_given_options(args: argparse.Namespace, function: Function) -> dict[str, Any]:
    """The options of `function` that are on the command line."""
    return {each.name: vars(args)[each.name] for each in get_options(function) if each.name in args}


def bind_options(
    args: argparse.Namespace, name: str, function: Function, *arguments: Any, **defaults: Any
) -> Function:
    """Binds `arguments`, and the given options or else their `defaults`, to `function`.

    Raises:
        ValueError: If a required option has no value. The message starts with `name`.
    """
    options = defaults | get_given_options(args, function)
    for option in get_options(function):
        if option.is_required and option.name not in options:
            raise ValueError(f"{name} requires {option.flag}")
    return functools.partial(function, *arguments, **options)


def add_environments(parser: argparse.ArgumentParser, factories: Mapping[str, Function]) -> None:
    """Adds the flags of all `factories`, and lists them in the help. Call after `add_options`."""
    lines = ["environments, with their options:"]
    for name, factory in factories.items():
        options = get_options(factory)
        for option in options:
            _add_flag(parser, parser, option, argparse.SUPPRESS)
        lines.append(f"  {name}")
        for text in (get_summary(factory), " ".join(option.usage for option in options)):
            wrapped = textwrap.wrap(text, 72, break_on_hyphens=False)
            lines += (f"      {line}" for line in wrapped)
    parser.epilog = "\n".join(lines)


def make_environment(
    args: argparse.Namespace, key: Array, factories: Mapping[str, Function], algorithm: Function
) -> Any:
    """Builds `args.environment`. Refuses flags that neither it nor `algorithm` takes."""
    factory = factories[args.environment]
    accepted = get_given_options(args, factory) | get_given_options(args, algorithm)
    for option in (option for other in factories.values() for option in get_options(other)):
        if option.name in args and option.name not in accepted:
            supported = ", ".join(each.flag for each in get_options(factory))
            raise ValueError(
                f"{args.environment} has no {option.flag}; its options are {supported}"
            )
    keys = [key] if "key" in inspect.signature(factory).parameters else []
    return bind_options(args, args.environment, factory, *keys)()
