"""The MusIK paper's algorithms: cover quality, gradient training, and the authors' experiment.

Run as `python -m benchmarks.musik [SECTION ...]`.
"""

import argparse
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

import jaxrl_bmdp as jb
from benchmarks.common import chosen_sections, print_table, seeds, timed
from jaxrl_bmdp.core.memory import release_memory_maps

ENVIRONMENTS = {
    "lock, H=25": partial(jb.envs.comb_lock, horizon=25),
    "ten diamonds": jb.envs.diamonds,
    "twins": jb.envs.twins,
    "side chain, H=10": partial(jb.envs.comb_lock, horizon=10, side_chain=True),
}
TRAINING_BUDGETS = {
    jb.musik: (4000, 10_000),
    jb.musik_comp: (4000, 10_000),
    jb.homer: (4000, 10_000),
    jb.briee: (9600, 19_200),
}
"""Without and with distractors: `samples` for a cover learner, and `episodes` for BRIEE."""
HEADER = (
    "Learner",
    "Environment",
    "Samples",
    "Episodes",
    "Alpha ≥ 0.8",
    "Median",
    "Lowest",
    "Status ok",
)


class CustomDecoder(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(3)(nn.relu(nn.Dense(32)(obs)))


def measure_covers(learner, name, make_env, samples, count, **options):
    """The alpha of the cover's worst layer, with epsilon 0.05, over `count` seeds."""
    alphas, ok_count = [], 0
    release_memory_maps()
    for env_key, key, evaluation_key in seeds(count):
        env = make_env(env_key)
        env = jb.envs.tabular(env) if learner is jb.musik_tab else env
        result = learner(key, env, num_states=env.num_states, samples=samples, **options)
        alphas.append(
            float(jb.analysis.cover_quality(evaluation_key, env, result.cover).alpha.min())
        )
        ok_count += bool(result.status.ok)
    return (
        f"`{learner.__name__}`",
        name,
        f"{samples:,}",
        f"{int(result.episodes):,}",
        f"{sum(alpha >= 0.8 for alpha in alphas)} of {count}",
        f"{np.median(alphas):.3f}",
        f"{min(alphas):.3f}",
        f"{ok_count} of {count}",
    )


def covers():
    cases = [(learner, name) for learner in (jb.musik, jb.musik_tab) for name in ENVIRONMENTS]
    cases.append((jb.musik_comp, "ten diamonds"))
    print_table(
        HEADER, (measure_covers(each, name, ENVIRONMENTS[name], 1500, 10) for each, name in cases)
    )


def distractors():
    make_env = partial(jb.envs.comb_lock, horizon=10, distractors=10)
    cases = (
        ("defaults", 1500, {}),
        ("custom decoder, no proposals", 10_000, {"decoder": CustomDecoder(), "proposals": False}),
    )
    rows = (measure_covers(jb.musik, name, make_env, n, 5, **options) for name, n, options in cases)
    print_table((HEADER[0], "Options", *HEADER[2:]), rows)


def run_without_proposals(learner, distractor_count, budget, env_key, key, evaluation_key):
    """The episodes and the mean return on the lock of H=6, with trained decoders only."""
    env = jb.envs.comb_lock(env_key, horizon=6, distractors=distractor_count)
    options = {"num_states": 3, "proposals": False}
    if learner is jb.briee:
        result = jb.briee(key, env, episodes=budget, **options)
        episodes = result.episodes
    else:
        cover_key, key = jax.random.split(key)
        explored = learner(cover_key, env, samples=budget, **options)
        result = jb.psdp(key, env, explored.cover, samples=budget, **options)
        episodes = explored.episodes + result.episodes
    return int(episodes), float(jb.evaluate(evaluation_key, env, result.policy).mean_return)


def training():
    """Each learner's own objective, without proposals. A return of 0.99 solves the lock."""

    def measure_row(learner, distractor_count, budget):
        release_memory_maps()
        runs = [run_without_proposals(learner, distractor_count, budget, *k) for k in seeds(5)]
        returns = np.array([value for _, value in runs])
        solved, lowest = f"{(returns >= 0.99).sum()} of 5", f"{returns.min():.3f}"
        return f"`{learner.__name__}`", distractor_count, f"{runs[0][0]:,}", solved, lowest

    rows = (
        measure_row(learner, distractor_count, budget)
        for learner, budgets in TRAINING_BUDGETS.items()
        for distractor_count, budget in zip((0, 10), budgets, strict=True)
    )
    print_table(("Learner", "Distractor bits", "Episodes", "Solved", "Lowest return"), rows)


def run_published_settings(preset, env_key, key, evaluation_key):
    """The authors' budgets at H=25 are 65,000 and 8,000 episodes, each divided by H."""
    env = jb.envs.comb_lock(env_key, horizon=25)
    cover_key, key = jax.random.split(key)
    explored = jb.musik_comp(cover_key, env, num_states=3, samples=2600, preset=preset)
    planned = jb.psdp(key, env, explored.cover, num_states=3, samples=320, preset=preset)
    value = jb.evaluate(evaluation_key, env, planned.policy).mean_return
    return f"{int(explored.episodes + planned.episodes):,}", f"{float(value):.3f}"


def authors():
    rows = (run_published_settings("authors", *keys) for keys in seeds(5))
    print_table(("Episodes", "Mean return"), rows)


def paper():
    print_table(("Episodes", "Mean return"), [run_published_settings("paper", *next(seeds(1)))])


def states(num_states=30, num_actions=3):
    """A random Block MDP with many states, with the advised samples. The first run compiles."""
    samples = 20 * num_states**2 * num_actions

    def measure_row(env_key, key, evaluation_key):
        sizes = {"horizon": 5, "num_states": num_states, "num_actions": num_actions}
        env = jb.envs.random_block_mdp(env_key, **sizes)
        result, seconds = timed(jb.musik, key, env, num_states=num_states, samples=samples)
        quality = jb.analysis.cover_quality(evaluation_key, env, result.cover, episodes=10_000)
        alpha = quality.alpha.min()
        return f"{int(result.episodes):,}", f"{alpha:.3f}", result.status.ok, f"{seconds:.0f}"

    print_table(("Episodes", "Alpha", "Ok", "Seconds"), (measure_row(*keys) for keys in seeds(3)))


def rate():
    """The cover's worst shortfall against n, on random Block MDPs. Also draws the figure."""
    from matplotlib.figure import Figure

    sizes, errors = np.array([100, 400, 1600, 6400]), []
    for samples in sizes:
        gaps = []
        for env_key, key, evaluation_key in seeds(10):
            env = jb.envs.random_block_mdp(env_key, horizon=4, num_states=4, num_actions=3)
            cover = jb.musik(key, env, num_states=4, samples=samples).cover
            quality = jb.analysis.cover_quality(evaluation_key, env, cover, episodes=40_000)
            gaps.append(float((quality.best - quality.reached).max()))
        errors.append(np.mean(gaps))
    slope = np.polyfit(np.log(sizes), np.log(errors), 1)[0]
    print_table(("n", *map(str, sizes), "Slope"), [("Error", *np.round(errors, 3), f"{slope:.2f}")])

    figure = Figure(figsize=(5, 3.5), layout="constrained")
    ax = figure.subplots()
    ax.loglog(sizes, errors, "o-", label="musik")
    ax.loglog(sizes, errors[0] * (sizes / sizes[0]) ** -0.5, "k--", label="slope -1/2")
    ax.set(xlabel="samples n", ylabel="largest shortfall in reaching a state")
    ax.legend(frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "figures" / "cover-error.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    sections = covers, distractors, training, authors, paper, states, rate
    for section in chosen_sections(parser, *sections)[0]:
        section()
