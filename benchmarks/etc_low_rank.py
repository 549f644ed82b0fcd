"""Low-rank Embed to Control: scores, a linear probe of the embedding, and the three oracles."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_bmdp as jb
from benchmarks.common import print_table, seeds
from benchmarks.etc_common import (
    COLUMNS,
    Run,
    format_columns,
    make_parser,
    measure_run,
    print_cold_times,
)
from jaxrl_bmdp import pomdp
from jaxrl_bmdp.pomdp.embed_to_control.oracles import ORACLES

_EVALUATION_EPISODES = 10_240
_PROBE_EPISODES = 2000

DEFAULT = pomdp.Etc(num_states=3, num_symbols=5, episodes=200_000)
ROWS: dict[str, tuple[Callable[[jax.Array], Any], pomdp.Etc]] = {
    "beacons": (lambda _: pomdp.beacons(), DEFAULT),
    "rings": (partial(pomdp.noisy_lock, rings=True), DEFAULT),
} | {
    name: (lambda _: pomdp.beacons(), DEFAULT.replace(episodes=5000, oracle=oracle))
    for name, oracle in ORACLES.items()
}


@jax.jit
def embed_episodes(
    representation: pomdp.Representation, env: Any, episodes: jb.Trajectories
) -> tuple[jax.Array, jax.Array]:
    """The embedding and the true belief before each action."""
    histories = episodes.observations, episodes.actions
    embeddings = jax.vmap(representation.embed_history)(*histories)
    return embeddings[:, :-1], jax.vmap(env.filter)(*histories)[0][:, :-1]


def compute_probe_r_squared(key: jax.Array, env: Any, result: pomdp.EtcResult) -> float:
    """The held-out R² of one linear map, for all layers, from the embedding to the true belief.

    Half of the episodes follow the learned policy, and half have uniform actions.
    """
    policies = result.policy, jb.Uniform(env.num_actions)
    batches = [
        embed_episodes(
            result.representation, env, jb.rollout(key, env, policy, episodes=_PROBE_EPISODES)
        )
        for key, policy in zip(jax.random.split(key), policies, strict=True)
    ]
    inputs, targets = (np.concatenate(each, dtype=float) for each in zip(*batches, strict=True))

    def select_rows(array: np.ndarray, parity: int) -> np.ndarray:
        return array[parity::2].reshape(-1, array.shape[-1])

    weights = np.linalg.lstsq(select_rows(inputs, 0), select_rows(targets, 0), rcond=1e-4)[0]
    expected = select_rows(targets, 1)
    errors = select_rows(inputs, 1) @ weights - expected
    return 1 - (errors**2).mean(0).sum() / expected.var(0).sum()


def compute_density_error(confidence: pomdp.ConfidenceSet, env: Any) -> float:
    """The mean L1 error of the densities of the first whole windows, which need no roll-in."""
    truth = env.discretised() if isinstance(env, pomdp.LowRank) else env
    truth = confidence.discretise_model(truth)
    roll_in = jnp.zeros((truth.num_actions, truth.num_states)).at[0].set(truth.start)
    exact = pomdp.window_density(truth, 1, roll_in, future=1, past=1)
    return float(jnp.abs(confidence.estimates.densities[1] - exact).sum(-1).mean())


def measure_seed(algorithm: pomdp.Etc, keys: jax.Array, env: Any) -> tuple[Run, float, float]:
    """A run, the R² of its probe, and its density error."""

    def estimate_value(policy: Any) -> float:
        return float(jb.evaluate(keys[2], env, policy, episodes=_EVALUATION_EPISODES).mean_return)

    best, uniform = map(estimate_value, (pomdp.plan(env).policy, jb.Uniform(env.num_actions)))
    run = measure_run(
        algorithm,
        keys[1],
        env,
        lambda policy: (estimate_value(policy) - uniform) / (best - uniform),
    )
    r_squared = compute_probe_r_squared(keys[2], env, run.result)
    return run, r_squared, compute_density_error(run.confidence, env)


def main() -> None:
    args = make_parser(__doc__, list(ROWS), seed_count=5).parse_args()
    if args.cold:
        lines = ["etc beacons --episodes 50000", "etc noisy-lock --rings --episodes 200000"]
        return print_cold_times(lines)

    def format_row(name: str) -> tuple[str, ...]:
        make_env, algorithm = ROWS[name]
        measured = [measure_seed(algorithm, keys, make_env(keys[0])) for keys in seeds(args.seeds)]
        runs, r_squared, errors = zip(*measured, strict=True)
        optimistic_value = np.mean([run.result.history.optimistic_value[-1] for run in runs])
        return (
            name,
            *format_columns(algorithm, runs),
            f"{np.median(r_squared):.3f} ({min(r_squared):.3f})",
            f"{np.mean(errors):.2f}",
            f"{optimistic_value:.2f}",
        )

    header = "Problem", *COLUMNS, "Probe R²: median (lowest)", "Density error", "Optimistic value"
    print_table(header, map(format_row, args.rows))


if __name__ == "__main__":
    main()
