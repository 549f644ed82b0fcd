"""The subcommands `plan`, `evaluate` and `etc`, on a `.pomdp` file or a built-in problem."""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax

from jaxrl_bmdp import plot, pomdp
from jaxrl_bmdp.cli import flags
from jaxrl_bmdp.cli.command import (
    Command,
    Report,
    add_learning_options,
    check_output_file,
    evaluate_policy,
    run_learner,
    split_seed,
    write_plot,
)
from jaxrl_bmdp.core.protocols import get_discount
from jaxrl_bmdp.core.validation import check_size
from jaxrl_bmdp.pomdp.formats.policy_files import check_policy_path

PROBLEMS: dict[str, flags.Function] = {
    "tiger": pomdp.tiger,
    "noisy-lock": pomdp.noisy_lock,
    "overcomplete": pomdp.overcomplete,
    "beacons": pomdp.beacons,
}

_ETC = partial(pomdp.etc, episodes=20_000)


def _add_problem_arguments(parser: argparse.ArgumentParser, function: flags.Function) -> None:
    parser.add_argument(
        "environment",
        metavar="PROBLEM",
        help="a .pomdp file, or one of the environments listed below",
    )
    flags.add_options(parser, function)
    flags.add_options(parser, pomdp.read)
    flags.add_environments(parser, PROBLEMS)


def _configure_plan(parser: argparse.ArgumentParser) -> None:
    _add_problem_arguments(parser, pomdp.plan)
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="write the infinite-horizon policy to this .alpha or .policy file",
    )


def _configure_evaluate(parser: argparse.ArgumentParser) -> None:
    _add_problem_arguments(parser, pomdp.read_policy)
    parser.add_argument(
        "policy", type=Path, metavar="POLICY", help="a file of pomdp-solve, SARSOP or ZMDP"
    )
    parser.add_argument(
        "--eval-episodes", type=int, default=1000, metavar="INT", help="default: 1000"
    )


def _configure_etc(parser: argparse.ArgumentParser) -> None:
    _add_problem_arguments(parser, _ETC)
    add_learning_options(parser)


def load_problem(
    args: argparse.Namespace, report: Report, function: flags.Function, *, needs_horizon: bool
) -> Any:
    """Builds or reads the problem, and reports its sizes and discount."""
    name = args.environment
    if name in PROBLEMS:
        env = flags.make_environment(args, split_seed(args)[0], PROBLEMS, function)
        if "discount" in args and not isinstance(env, pomdp.Model):
            raise ValueError(f"{name} has no --discount")
        env = env.replace(discount=args.discount) if "discount" in args else env
    elif not Path(name).exists():
        raise ValueError(f"{name} is neither a file nor one of {', '.join(PROBLEMS)}")
    elif needs_horizon and "horizon" not in args:
        raise ValueError("episodes need a horizon, and a .pomdp file has none; pass --horizon")
    else:
        # A file needs no key, so planning on one does not start JAX's compiler.
        no_key: Any = None
        factories = {name: partial(pomdp.read, name)} | PROBLEMS
        env = flags.make_environment(args, no_key, factories, function)
    is_tabular = isinstance(env, pomdp.Model) and env.basis is None
    fields = {
        "horizon": env.horizon,
        "discount": get_discount(env),
        "num_states": len(env.start),
        "num_actions": env.num_actions,
        "num_observations": env.num_observations if is_tabular else None,
    }
    text = (
        f"{name}: horizon {env.horizon or 'infinite'}, discount {fields['discount']:.10g}, "
        f"{len(env.start)} states, {env.num_actions} actions, "
        f"{fields['num_observations'] or 'real'} observations"
    )
    report.add("environment", text, environment=name, **fields)
    return env


def _check_output(path: Path, model: pomdp.Model) -> None:
    """Validates `--output` before planning."""
    check_policy_path(path)
    if model.horizon is not None:
        raise ValueError("--output writes a stationary policy, so it needs a file and no --horizon")
    check_output_file("--output", path)


def _run_plan(args: argparse.Namespace) -> Report:
    report = Report(algorithm="plan")
    model = load_problem(args, report, pomdp.plan, needs_horizon=False)
    if args.output:
        _check_output(args.output, model)
    start_time = time.perf_counter()
    result = jax.block_until_ready(pomdp.plan(model, **flags.get_given_options(args, pomdp.plan)))
    seconds = time.perf_counter() - start_time
    value, upper_bound = float(result.value), float(result.upper_bound)
    kind = "lower bound" if report.fields["num_observations"] else "estimate"
    text = f"{value:.7g} ({'exact' if result.exact else kind})"
    report.add("value", text, value=value, exact=result.exact)
    report.add("upper bound", f"{upper_bound:.7g}", upper_bound=upper_bound)
    report.add("seconds", f"{seconds:.2f}", seconds=seconds)
    if args.output:
        assert isinstance(result.policy, pomdp.BeliefPolicy)
        pomdp.write_policy(args.output, result.policy)
        report.add("saved", str(args.output), saved=str(args.output))
    return report


def _run_evaluate(args: argparse.Namespace) -> Report:
    check_size("--eval-episodes", args.eval_episodes)
    report = Report(algorithm="evaluate", seed=args.seed)
    model = load_problem(args, report, pomdp.read_policy, needs_horizon=True)
    evaluate_policy(args, report, split_seed(args)[2], model, pomdp.read_policy(args.policy, model))
    return report


def _run_etc(args: argparse.Namespace) -> Report:
    _, learner_key, evaluation_key = split_seed(args)
    report = Report(algorithm="etc", seed=args.seed)
    env = load_problem(args, report, _ETC, needs_horizon=True)
    options = {name: report.fields[name] for name in ("num_states", "num_observations")}
    options |= flags.get_given_options(args, _ETC)
    result = run_learner(args, report, partial(_ETC, learner_key, env, **options))
    reference = pomdp.plan(env, progress=False) if report.fields["num_observations"] else None
    optimum = reference.value if reference and reference.exact else None
    evaluate_policy(args, report, evaluation_key, env, result.policy, optimum)
    if reference and options["num_observations"] == env.num_observations:
        value = float(pomdp.value(env, result.policy))
        report.add("value", f"{value:.4f} (exact)", value=value)
    if args.plots:
        figure = plot.gap_and_radius(result, env if "value" in report.fields else None)
        write_plot(args, report, "gap-and-radius", figure)
    return report


COMMANDS = (
    Command("plan", "Plans on a known POMDP.", _configure_plan, _run_plan),
    Command("evaluate", "Simulates a policy file on a POMDP.", _configure_evaluate, _run_evaluate),
    Command("etc", flags.get_summary(_ETC), _configure_etc, _run_etc),
)
