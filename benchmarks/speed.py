"""Seconds and peak memory across the library, on whatever device JAX finds.

Run as `python -m benchmarks.speed [SECTION ...]`, with nothing else running. A cold figure is from
a new process with no compilation cache. Memory is the host's.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import tempfile

import jax
import jax.numpy as jnp

import jaxrl_bmdp as jb
from benchmarks.calls import BASE_SIZES, CALLS, PIXEL_TASKS, make_lock
from benchmarks.common import (
    AUTHORS_BUDGETS,
    FIRST_SEED,
    chosen_sections,
    print_table,
    seeds,
    timed,
    timed_process,
    timed_python,
)
from jaxrl_bmdp._utils.random import derive_keys


def time_call(name, size, batch=0):
    _, megabytes, output = timed_python("benchmarks.calls", name, size, batch)
    return json.loads(output) | {"megabytes": megabytes}


def format_cold_and_warm(figures):
    return f"{figures['cold']:.1f} / {figures['warm']:.3f}"


def time_command(line, seed=FIRST_SEED, cache=None):
    """The seconds, peak megabytes and report of `jaxrl-bmdp line`."""
    arguments = (*line.split(), "--seed", seed, "--json")
    seconds, megabytes, output = timed_python("jaxrl_bmdp", *arguments, cache=cache, may_fail=True)
    return seconds, megabytes, json.loads(output)


def make_command_row(line):
    seconds, megabytes, report = time_command(line)
    score = report.get("mean_return", report.get("alpha"))
    figures = f"{report['episodes']:,}", f"{score:.3f}", f"{seconds:.1f}", f"{megabytes:,.0f}"
    return f"`{line}`", *figures, report["status"]["message"]


COMMAND_HEADER = ("Command", "Episodes", "Return or alpha", "Seconds", "Peak MB", "Status")


def headline(args):
    """`solve` on the H=100 lock: medians of five seeds, each of which must be solved."""
    line = "solve comb-lock --horizon 100"
    cold = [time_command(line, FIRST_SEED + seed) for seed in range(5)]
    assert all(report["mean_return"] >= 0.99 for _, _, report in cold)
    with tempfile.TemporaryDirectory() as cache:
        cached = [time_command(line, cache=cache)[0] for _ in range(2)][1]
    times = statistics.median(run[0] for run in cold), cached, time_call("solve", 100)["warm"]
    row = f"`{line}`", *(f"{each:.2f}" for each in times), f"{max(run[1] for run in cold):.0f}"
    print_table(("Command", "Cold, s", "With the cache, s", "Warm call, s", "Peak MB"), [row])


def equal_work(args):
    """The authors' networks, steps and budgets: in our code and, with `--peer`, in theirs."""

    def make_rows():
        for horizon in args.horizons:
            cover_episodes, psdp_episodes = AUTHORS_BUDGETS[horizon]
            sizes = (
                f"--cover-samples {cover_episodes // horizon} --samples {psdp_episodes // horizon}"
            )
            yield make_command_row(f"psdp comb-lock --horizon {horizon} --preset authors {sizes}")
            if args.peer:
                line = f"--horizon {horizon} --num_episodes {cover_episodes}"
                line += f" --num_episodes_psdp {psdp_episodes}"
                with tempfile.TemporaryDirectory() as directory:
                    arguments = (
                        *shlex.split(args.peer),
                        *line.split(),
                        "--temp_path",
                        f"{directory}/run",
                    )
                    options = {"cwd": directory, "stderr": subprocess.DEVNULL}
                    seconds, megabytes, output = timed_process(arguments, **options)
                figures = output.strip().splitlines()[-1], f"{seconds:.1f}", f"{megabytes:,.0f}"
                yield f"Theirs, `{line}`", f"{cover_episodes + psdp_episodes:,}", *figures, ""

    print_table(COMMAND_HEADER, make_rows())


def rollouts(args, episodes=1000, horizon=100):
    """Steps a second on the lock, beside a loop that only draws noise and applies the emission."""
    env, policy = make_lock(horizon), jb.Uniform(10)
    emit = jax.vmap(env.emission.emit, in_axes=(0, None, None, None))

    @jax.jit
    def emit_observations(key):
        def observe(layer):
            obs, _ = emit(derive_keys(key, layer, (episodes,)), jnp.zeros(0, bool), 0, layer)
            return jnp.isfinite(obs).all()

        return jax.lax.map(observe, jnp.arange(horizon))

    loops = {
        "Noise and emission alone": emit_observations,
        "`evaluate`": lambda key: jb.evaluate(key, env, policy, episodes=episodes),
        "`rollout`": lambda key: jb.rollout(key, env, policy, episodes=episodes),
    }

    def measure_rate(loop):
        seconds = statistics.median([timed(loop, keys[1])[1] for keys in seeds(10)][1:])
        return f"{episodes * horizon / seconds:,.0f}"

    print_table(
        ("Loop", "Steps a second"), ((name, measure_rate(loop)) for name, loop in loops.items())
    )


def calls(args):
    """Every public algorithm, small and large. Each cell is seconds, cold / warm."""

    def make_row(name, case):
        small, large = (time_call(name, size) for size in case.sizes)
        batched = (
            format_cold_and_warm(time_call(name, case.sizes[0], 4)) if case.is_traceable else ""
        )
        command_seconds = []
        if case.command:
            with tempfile.TemporaryDirectory() as cache:
                line = f"{case.command} {case.sizes[0]}"
                command_seconds = [f"{time_command(line, cache=cache)[0]:.1f}" for _ in range(2)]
        sizes = "{} = {:,} and {:,}".format(case.unit, *case.sizes)
        figures = (
            f"{max(small['compiling'], large['compiling']):.1f}",
            format_cold_and_warm(small),
            batched,
            " / ".join(command_seconds),
            format_cold_and_warm(large),
        )
        return f"`{name}`", sizes, *figures, f"{large['megabytes']:,.0f}"

    header = "Call", "Sizes", "Compiling", "Small", "4 seeds under `vmap`", "Command", "Large"
    print_table((*header, "Peak MB"), (make_row(name, CALLS[name]) for name in args.only or CALLS))


def scaling(args):
    """Ten times each size, one at a time. Each cell is episodes, warm seconds and peak MB."""

    def make_cell(learner, name, factor):
        if (learner, name) == ("solve", "samples"):
            return ""
        figures = time_call(f"{learner} {name}", factor)
        cell = f"{figures['episodes']:,}; {figures['warm']:.2f} s; {figures['megabytes']:,.0f} MB"
        return cell if figures["is_ok"] else f"{cell}; not ok"

    learners = ("solve", "musik_comp")
    cases = [("Base", "horizon", 1)]
    cases += [(f"{name.capitalize()} {10 * size:,}", name, 10) for name, size in BASE_SIZES.items()]
    rows = ((label, *(make_cell(each, *case) for each in learners)) for label, *case in cases)
    print_table(("", *learners), rows)


def large(args):
    """Long horizons."""
    lines = ["solve comb-lock --horizon 500", "musik comb-lock --horizon 50 --samples 1000"]
    print_table(COMMAND_HEADER, map(make_command_row, lines))


def device(args):
    """What compares an accelerator with a CPU: `solve` on pixels, and on many seeds at once."""
    cases = [(name, 0) for name in PIXEL_TASKS]
    if jax.default_backend() == "cpu":
        cases += [("16 plain seeds", 10), ("16 vmapped seeds", 10)]
    else:
        cases += [("solve", 100), ("256 vmapped seeds", 100)]
    rows = ((name, size or "", format_cold_and_warm(time_call(name, size))) for name, size in cases)
    print_table(("Task", "The lock's horizon", "Seconds, cold / warm"), rows)


if __name__ == "__main__":
    # Child processes need memory on the same accelerator.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a command that runs the MusIK authors' main.py")
    parser.add_argument("--horizons", type=int, nargs="+", default=[25, 100], help="of equal work")
    parser.add_argument("--only", nargs="+", choices=CALLS, help="the calls to time")
    # A child's peak memory starts at its parent's, so the one section that runs here comes last.
    sections, args = chosen_sections(
        parser, headline, equal_work, calls, scaling, large, device, rollouts
    )
    for section in sections:
        print(section.__doc__, end="\n\n")
        section(args)
