"""The `sweep` subcommand."""

import argparse
import os
import sys
from pathlib import Path

from jaxrl_bmdp import benchmark
from jaxrl_bmdp._utils.extras import import_extra
from jaxrl_bmdp.cli import flags
from jaxrl_bmdp.cli.command import Command, Report, check_output_file


def _configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("sweep.jsonl"),
        metavar="FILE",
        help="the runs so far, to which new ones are appended; default: sweep.jsonl",
    )
    parser.add_argument("--figure", type=Path, metavar="FILE", help="draw the learning curves")
    flags.add_options(parser, benchmark.run_sweep)
    suites = (f"  {name}: {' '.join(tasks)}" for name, tasks in benchmark.SUITES.items())
    parser.epilog = "\n".join([f"methods: {' '.join(benchmark.METHODS)}", "suites:", *suites])


def _execute(args: argparse.Namespace) -> Report:
    if args.seed:
        raise ValueError("sweep has no --seed, since its seeds start at 1000; pass --seeds")
    check_output_file("--results", args.results)
    check_output_file("--figure", args.figure)
    if args.figure:
        import_extra("matplotlib", "plot")
    sys.path.append(os.getcwd())  # For the module of a name like module:name.
    runs = benchmark.run_sweep(args.results, **flags.get_given_options(args, benchmark.run_sweep))
    report = Report(runs=[run._asdict() | {"cell": run.cell._asdict()} for run in runs])
    report.add("", benchmark.format_table(runs))
    if args.figure:
        benchmark.plot_runs(runs).savefig(args.figure, dpi=110)
    return report


COMMANDS = (Command("sweep", flags.get_summary(benchmark.run_sweep), _configure, _execute),)
