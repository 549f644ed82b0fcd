"""Writes docs/api.md from the docstrings. Run as `python -m docs.build_api`."""

import enum
import inspect
import re
import textwrap
import types
import typing
from pathlib import Path

import jaxrl_bmdp

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

Built from the docstrings by `python -m docs.build_api`. The examples run as tests, with `jax`,
`jax.numpy as jnp` and the names of the example's own module in scope.
"""


def is_in_package(value):
    return getattr(value, "__module__", None) and value.__module__.startswith("jaxrl_bmdp")


def get_members(module):
    """The public functions and classes of `module`, functions first."""
    names = getattr(module, "__all__", None)
    if names is None:
        defined = (
            n for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__
        )
        names = [name for name in defined if not name.startswith("_")]
    collected = {name: getattr(module, name) for name in names}
    ordered = sorted(collected.items(), key=lambda item: (inspect.isclass(item[1]), item[0]))
    return [(name, value) for name, value in ordered if callable(value)]


def get_related_classes():
    """The options and results that public functions name, where those have no public name."""
    public = [value for module in get_modules() for _, value in get_members(module)]
    collected = set()
    for function in filter(inspect.isfunction, public):
        for hint in typing.get_type_hints(function).values():
            collected |= set(filter(inspect.isclass, (hint, *typing.get_args(hint))))
    unexported = (cls for cls in collected if is_in_package(cls) and cls not in public)
    return sorted(((cls.__name__, cls) for cls in unexported), key=lambda item: item[0])


def format_signature(name, function):
    """The call, with its defaults but without annotations."""
    parameters = inspect.signature(function).parameters.values()
    unannotated = [
        each.replace(annotation=each.empty) for each in parameters if each.name != "self"
    ]
    return name + re.sub(r" at 0x[0-9a-f]+", "", str(inspect.Signature(unannotated)))


def convert_to_markdown(paragraph):
    """One paragraph of a Google-style docstring."""
    heading, _, body = paragraph.partition("\n")
    if heading.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    if heading in ("Args:", "Attributes:", "Raises:"):
        return re.sub(r"(?m)^([\w*]+): ", r"- `\1`: ", textwrap.dedent(body))
    if heading in ("Returns:", "Yields:"):
        return f"{heading} {textwrap.dedent(body)}"
    return paragraph


def format_docstring(value):
    return [
        convert_to_markdown(each) for each in (inspect.getdoc(value) or "").split("\n\n") if each
    ]


def format_methods(cls):
    """One line for each documented method and property that `kind` defines itself."""
    for name, member in vars(cls).items():
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if isinstance(member, enum.Enum):
            yield f"- `{name}` = {member.value}"
        elif name[0] != "_" and callable(function) and is_in_package(function) and function.__doc__:
            is_property = isinstance(member, property)
            call = name if is_property else format_signature(name, getattr(cls, name))
            first, *rest = format_docstring(function)
            yield "\n\n".join([f"**`.{call}`** {first}", *rest])


def format_section(title, introduction, entries):
    yield f"## {title}"
    yield from introduction
    for name, value in entries:
        yield f"### {name}"
        if not inspect.isclass(value):
            yield f"```py\n{format_signature(name, value)}\n```"
        yield from format_docstring(value)
        if inspect.isclass(value):
            yield from format_methods(value)


def get_modules():
    exported = (getattr(jaxrl_bmdp, name) for name in sorted(jaxrl_bmdp.__all__))
    return [jaxrl_bmdp, *(each for each in exported if isinstance(each, types.ModuleType))]


def build_page():
    contents = (
        f"- `{module.__name__}`: " + ", ".join(f"`{name}`" for name, _ in get_members(module))
        for module in get_modules()
    )
    sections = [
        (module.__name__, format_docstring(module), get_members(module)) for module in get_modules()
    ]
    sections.append(
        ("Options and results", ["Classes that the functions above name."], get_related_classes())
    )
    parts = (part for each in sections for part in format_section(*each))
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(contents), *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
