"""One subcommand for each Block MDP learner."""

import argparse
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from jaxrl_bmdp import analysis, envs, plot
from jaxrl_bmdp.block.baselines.briee import briee
from jaxrl_bmdp.block.baselines.homer import homer
from jaxrl_bmdp.block.musik import musik
from jaxrl_bmdp.block.musik_comp import musik_comp
from jaxrl_bmdp.block.musik_tab import musik_tab
from jaxrl_bmdp.block.solve import Solution, solve
from jaxrl_bmdp.cli import flags
from jaxrl_bmdp.cli.command import (
    Command,
    Report,
    add_learning_options,
    evaluate_policy,
    run_learner,
    split_seed,
    write_plot,
)
from jaxrl_bmdp.cli.external import LIBRARIES
from jaxrl_bmdp.cli.psdp import explore_then_psdp

ENVIRONMENTS: dict[str, flags.Function] = {
    "comb-lock": partial(envs.comb_lock, horizon=10),
    "simplex-lock": partial(envs.simplex_lock, horizon=10),
    "diamonds": envs.diamonds,
    "twins": envs.twins,
    "random-block-mdp": envs.random_block_mdp,
    "pixel-world": envs.pixel_world,
}

# Each entry is a subcommand, with a flag for each keyword that is a number, boolean or string.
LEARNERS: dict[str, flags.Function] = {
    "solve": solve,
    "musik": partial(musik, samples=1500),
    "musik-comp": partial(musik_comp, samples=1500),
    "musik-tab": partial(musik_tab, samples=1500),
    "psdp": explore_then_psdp,
    "homer": partial(homer, samples=1500),
    "briee": partial(briee, episodes=12_000),
}

_EPSILON = 0.05


def _add_arguments(learner: flags.Function, parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "environment",
        metavar="ENVIRONMENT",
        help="one of those listed below; a built-in one also gives --num-states its default",
    )
    parser.add_argument("--tabular", action="store_true", help="observe the states as integers")
    flags.add_options(parser, learner)
    flags.add_environments(parser, ENVIRONMENTS | LIBRARIES)
    add_learning_options(parser)


def _make_environment(args: argparse.Namespace, key: Array, learner: flags.Function) -> Any:
    name, factories = args.environment, ENVIRONMENTS | LIBRARIES
    library, _, env_id = name.partition(":")
    if env_id and f"{library}:ID" in LIBRARIES:
        factories[name] = partial(LIBRARIES[f"{library}:ID"], env_id)
    elif name not in ENVIRONMENTS:
        raise ValueError(f"invalid choice: {name!r} (choose from {', '.join(factories)})")
    env = flags.make_environment(args, key, factories, learner)
    if not (args.tabular or (args.command.name == "musik-tab" and name in ENVIRONMENTS)):
        return env
    if not isinstance(env, envs.BlockMDP):
        raise ValueError(f"{name} has no tabular form; choose another environment")
    return envs.tabular(env)


def _add_environment(report: Report, name: str, env: Any) -> None:
    sizes = {size: getattr(env, size, None) for size in ("horizon", "num_states", "num_actions")}
    states = f"{env.num_states} states, " if sizes["num_states"] else ""
    text = f"{name}: horizon {env.horizon}, {states}{env.num_actions} actions"
    report.add("environment", text, environment=name, **sizes)


def _add_alpha(report: Report, quality: analysis.CoverQuality) -> None:
    alpha, error = np.asarray(quality.alpha), np.asarray(quality.standard_error)
    worst = alpha.argmin()
    report.add(
        "alpha",
        f"{alpha[worst]:.3f} +/- {error[worst]:.3f} in the worst layer, {worst} "
        f"(epsilon {_EPSILON})",
        alpha=alpha[worst],
        alpha_by_layer=alpha,
        standard_error=error[worst],
        epsilon=_EPSILON,
    )


def _plot_solution(
    args: argparse.Namespace, report: Report, key: Array, env: Any, solution: Solution
) -> None:
    """Plots the learned graph, and the decoder of the middle or the last successful layer."""
    layer = env.horizon // 2 if solution.status.ok else max(int(solution.status.layer) - 1, 0)
    write_plot(args, report, "latent-graph", plot.latent_graph(solution))
    write_plot(args, report, "examples", plot.examples(solution, layer=layer))
    if isinstance(env, envs.BlockMDP):
        table = analysis.confusion(key, env, solution.cover, solution.decode, layer=layer)
        write_plot(args, report, "confusion", plot.confusion(table))


def _run_command(learner: flags.Function, args: argparse.Namespace) -> Report:
    env_key, learner_key, evaluation_key = split_seed(args)
    env = _make_environment(args, env_key, learner)
    report = Report(algorithm=args.command.name, seed=args.seed)
    _add_environment(report, args.environment, env)

    defaults = {"num_states": env.num_states} if hasattr(env, "num_states") else {}
    name = f"{args.command.name} on {args.environment}"
    bound_learner = flags.bind_options(args, name, learner, learner_key, env, **defaults)
    result = run_learner(args, report, bound_learner)
    has_model = isinstance(env, envs.BlockMDP)
    if hasattr(result, "policy"):
        optimum = analysis.optimal_value(env) if has_model else None
        evaluate_policy(args, report, evaluation_key, env, result.policy, optimum)
    if has_model and hasattr(result, "cover") and (args.plots or not hasattr(result, "policy")):
        quality = analysis.cover_quality(
            evaluation_key, env, result.cover, epsilon=_EPSILON, episodes=args.eval_episodes
        )
        if not hasattr(result, "policy"):
            _add_alpha(report, quality)
        if args.plots:
            write_plot(args, report, "coverage", plot.coverage(quality))
    if args.plots and isinstance(result, Solution):
        try:
            _plot_solution(args, report, evaluation_key, env, result)
        except ValueError as error:  # The dense model may not fit in memory; keep the report.
            report.add("skipped plots", str(error), plot_error=str(error))
    return report


COMMANDS = tuple(
    Command(
        name, flags.get_summary(each), partial(_add_arguments, each), partial(_run_command, each)
    )
    for name, each in LEARNERS.items()
)
