"""The overhead of `from_gymnasium`: microseconds for each step of one episode.

Run as `python -m benchmarks.adapters`.
"""

import statistics
import time

import gymnasium
import jax
import numpy as np
from minigrid.wrappers import FullyObsWrapper

import jaxrl_bmdp as jb
from benchmarks.common import FIRST_SEED, print_table

HORIZON = 40
BATCH_SIZES = (8, 256)
SIMULATORS = {
    "CliffWalking": lambda: gymnasium.make("CliffWalking-v1"),
    "DoorKey-8x8, fully observed": lambda: FullyObsWrapper(
        gymnasium.make("MiniGrid-DoorKey-8x8-v0")
    ),
}


def play_directly(simulators, actions):
    """Plays `[B, H]` actions in a Python loop, in the order that the adapter uses."""
    for seed, simulator in enumerate(simulators):
        simulator.reset(seed=seed)
    for layer_actions in actions.T.tolist():
        for simulator, action in zip(simulators, layer_actions, strict=True):
            simulator.step(action)


def measure_step_microseconds(play, batch_size):
    """The median over five batches, after one that compiles and builds the simulators."""
    seconds = []
    for seed in range(FIRST_SEED, FIRST_SEED + 6):
        start_time = time.perf_counter()
        jax.block_until_ready(play(seed))
        seconds.append(time.perf_counter() - start_time)
    return f"{statistics.median(seconds[1:]) / (batch_size * HORIZON) * 1e6:.0f}"


def make_row(name, batch_size):
    simulators = [SIMULATORS[name]() for _ in range(batch_size)]
    with jb.envs.from_gymnasium(SIMULATORS[name], horizon=HORIZON) as env:
        policy = jb.Uniform(env.num_actions)

        def play_loop(seed):
            generator = np.random.default_rng(seed)
            play_directly(
                simulators, generator.integers(env.num_actions, size=(batch_size, HORIZON))
            )

        @jax.jit
        def play_adapter(seed):
            return jb.rollout(jax.random.key(seed), env, policy, episodes=batch_size)

        figures = [
            measure_step_microseconds(play, batch_size) for play in (play_loop, play_adapter)
        ]
    return name, batch_size, *figures


if __name__ == "__main__":
    header = ("Simulator", "Batch size", "Python loop", "`rollout` through the adapter")
    print_table(header, (make_row(name, size) for name in SIMULATORS for size in BATCH_SIZES))
