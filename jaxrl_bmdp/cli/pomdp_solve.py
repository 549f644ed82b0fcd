"""The subcommand `pomdp-solve`, on a `.pomdp` file, a built-in problem or another library's."""

import argparse
from functools import partial
from typing import Any

from jaxrl_bmdp import plot, pomdp
from jaxrl_bmdp.cli import external, flags
from jaxrl_bmdp.cli.command import (
    Command,
    Report,
    add_learning_options,
    evaluate_policy,
    run_learner,
    split_seed,
    write_plot,
)
from jaxrl_bmdp.cli.pomdp import PROBLEMS, load_problem

_SOLVE = partial(pomdp.solve, episodes=20_000)


def _configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "environment",
        metavar="PROBLEM",
        help="a .pomdp file, or one of the environments listed below",
    )
    flags.add_options(parser, _SOLVE)
    flags.add_options(parser, pomdp.read)
    flags.add_environments(parser, PROBLEMS | external.LIBRARIES)
    add_learning_options(parser)


def _make_environment(args: argparse.Namespace, report: Report) -> Any:
    name = args.environment
    library, _, env_id = name.partition(":")
    if not (env_id and (factory := external.LIBRARIES.get(f"{library}:ID"))):
        if given := flags.get_given_options(args, external.make_gymnasium).keys() - {"horizon"}:
            raise ValueError(f"{name} has no --{min(given).replace('_', '-')}")
        return load_problem(args, report, _SOLVE, needs_horizon=True)
    factories: dict[str, Any] = (
        {name: partial(factory, env_id), "file": pomdp.read} | PROBLEMS | external.LIBRARIES
    )
    env = flags.make_environment(args, split_seed(args)[0], factories, _SOLVE)
    text = f"{name}: horizon {env.horizon}, {env.num_actions} actions"
    report.add(
        "environment", text, environment=name, horizon=env.horizon, num_actions=env.num_actions
    )
    return env


def _run_command(args: argparse.Namespace) -> Report:
    _, learner_key, evaluation_key = split_seed(args)
    report = Report(algorithm="pomdp-solve", seed=args.seed)
    env = _make_environment(args, report)
    options = flags.get_given_options(args, _SOLVE)
    solution = run_learner(args, report, partial(_SOLVE, learner_key, env, **options))
    kind = "stationary" if solution.is_stationary else "one for each step"
    report.add(
        "model",
        f"{solution.state_count} states, {kind}, predicts a return of {solution.value:.3f}",
        learned_states=solution.state_count,
        stationary=solution.is_stationary,
        predicted_return=solution.value,
    )
    evaluate_policy(args, report, evaluation_key, env, solution.policy)
    if args.plots:
        write_plot(args, report, "model", plot.pomdp_model(solution))
    return report


COMMANDS = (Command("pomdp-solve", flags.get_summary(_SOLVE), _configure_parser, _run_command),)
