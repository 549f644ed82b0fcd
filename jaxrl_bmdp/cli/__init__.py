"""The `jaxrl-bmdp` command. Each module of subcommands adds its `COMMANDS` here."""

import argparse
import contextlib
import logging
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

from jaxrl_bmdp.cli import block, pomdp, pomdp_solve, sweep
from jaxrl_bmdp.cli.cache import configure_compilation_cache
from jaxrl_bmdp.cli.command import Command, Report

COMMANDS: tuple[Command, ...] = (
    *block.COMMANDS,
    *pomdp.COMMANDS,
    *pomdp_solve.COMMANDS,
    *sweep.COMMANDS,
)

_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


class _ArgumentParser(argparse.ArgumentParser):
    """Raises errors for `main`, which prints each as one line."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def _build_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="jaxrl-bmdp",
        description="Runs an algorithm on an environment, and evaluates the result.",
        epilog="example: jaxrl-bmdp solve comb-lock --horizon 100",
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", title="commands")
    for command in COMMANDS:
        subparser = subparsers.add_parser(
            command.name,
            help=command.summary,
            description=command.summary,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.set_defaults(command=command)
        command.configure(subparser)
        group = subparser.add_argument_group("general options")
        group.add_argument("--seed", type=int, default=0, metavar="INT", help="default: 0")
        group.add_argument("--json", action="store_true", help="print one JSON object")
        group.add_argument(
            "--no-cache", action="store_true", help="neither read nor write compiled programs"
        )
    return parser


def _execute_command(args: argparse.Namespace) -> Report:
    # JAX logs the traceback of an error in a host callback, and then raises it as text too.
    logging.getLogger("jax._src.callback").setLevel(logging.CRITICAL)
    try:
        # Simulators may print, and standard output is reserved for the report.
        with configure_compilation_cache(not args.no_cache), contextlib.redirect_stdout(sys.stderr):
            return args.command.execute(args)
    except jax.errors.JaxRuntimeError as error:
        if match := re.search(r"^ValueError: (.*)", str(error), re.MULTILINE):
            raise ValueError(match[1]) from error
        raise


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line. Returns 0, or 1 if the run failed, or 2 for bad input."""
    try:
        args = _build_parser().parse_args(argv)
        report = _execute_command(args)
    except (ValueError, TypeError, OSError, ImportError) as error:
        print("jaxrl-bmdp: error:", *str(error).split(), file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        print("jaxrl-bmdp: interrupted", file=sys.stderr)
        return _INTERRUPTED
    print(report.format_json() if args.json else report.format_text())
    return 0 if report.ok else _FAILED
