"""The named tasks and suites, and the score of a policy on a task."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp import envs
from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp.analysis import optimal_value
from jaxrl_bmdp.benchmark import external_tasks, locks, mazes
from jaxrl_bmdp.core.policies import OpenLoop, Uniform
from jaxrl_bmdp.core.protocols import Environment, Policy, get_discount
from jaxrl_bmdp.core.rollout import Episodes, evaluate, play_episodes, start_episodes
from jaxrl_bmdp.core.validation import check_env, check_key

_MIN_BASELINE_EPISODES = 20


@jit(static_argnums=4)
def _estimate_values(
    key: Array, env: Environment, policy: Policy, optimum: ArrayLike, size: int
) -> Array:
    """`[2]` the mean return of `policy` with its large penalties, and without them.

    A penalty is large if it exceeds `optimum` in magnitude even after the highest reward at every
    step. It is replaced by the lowest other reward, or by 0 if that is lower.
    """

    def record_reward(before: Episodes, actions: Array, after: Episodes) -> tuple[Array, Array]:
        return after.reward, before.is_running

    episodes = start_episodes(key, env, size)
    _, (rewards, is_played) = play_episodes(env, policy, episodes, record_reward)
    is_penalty = rewards < -jnp.abs(optimum) - env.horizon * rewards.max(initial=0)
    replacement = rewards.min(where=is_played & ~is_penalty, initial=0)
    both = jnp.stack([rewards, jnp.where(is_penalty, replacement, rewards)]).mean(-1)
    return (both * jnp.float32(get_discount(env)) ** jnp.arange(env.horizon, dtype="f4")).sum(-1)


class Task(NamedTuple):
    """A distribution over environments whose optimal values are known.

    Attributes:
        make: Maps a key to a `BlockMDP`, or to any environment and its optimal value. It also gets
            `horizon=` if the sweep names horizons.
        threshold: The score that solves the task. A score is 0 for the best of uniform and
            constant actions, and 1 for the optimum.
        evaluation_episodes: The fresh episodes that estimate a policy's value.
    """

    make: Callable[..., Any]
    threshold: float = 0.95
    evaluation_episodes: int = 4000

    def sample(self, key: Array, horizon: int | None = None) -> tuple[Environment, ArrayLike]:
        """An environment and its optimal value."""
        made = self.make(key) if horizon is None else self.make(key, horizon=horizon)
        return made if type(made) is tuple else (made, optimal_value(made))

    def measure_value(self, key: Array, env: Environment, policy: Policy) -> Array:
        """The mean return of `policy` on fresh episodes."""
        return evaluate(key, env, policy, episodes=self.evaluation_episodes).mean_return

    def measure_baseline(self, key: Array, env: Environment, optimum: ArrayLike) -> Array:
        """The best mean return of uniform actions and of the constant ones short of `optimum`.

        Each is also measured without its large penalties, which would give a score near 1 to every
        policy that avoids them.
        """
        key, env = check_key(key), check_env(env)
        episodes = max(self.evaluation_episodes // 10, _MIN_BASELINE_EPISODES)
        constants = (OpenLoop(jnp.full(env.horizon, action)) for action in range(env.num_actions))
        policies: list[Policy] = [Uniform(env.num_actions), *constants]
        values = jnp.stack(
            [_estimate_values(key, env, each, optimum, episodes) for each in policies]
        )
        is_suboptimal = (values < optimum) & ~jnp.isclose(values, optimum, atol=0)
        return values.max(where=is_suboptimal, initial=values[0, 0])


def _make_diamonds(key: Array, horizon: int = 20) -> envs.BlockMDP:
    return envs.diamonds(key, count=horizon // 2)


def _make_lock_task(threshold: float = 0.99, horizon: int = 20, **options: Any) -> Task:
    return Task(partial(envs.comb_lock, horizon=horizon, **options), threshold)


def _make_toy_text_task(name: str, horizon: int, evaluation_episodes: int) -> Task:
    make = partial(external_tasks.make_toy_text, name=name, horizon=horizon)
    return Task(make, evaluation_episodes=evaluation_episodes)


_GROUPS = {
    "locks": {
        "lock": _make_lock_task(horizon=100),
        "dense-lock": _make_lock_task(0.95, dense=True),
        "distractors": _make_lock_task(distractors=10),
        "nonlinear": _make_lock_task(nonlinear=True),
        "nonlinear-distractors": _make_lock_task(0.95, 6, nonlinear=True, distractors=10),
        "five-good-states": _make_lock_task(good_states=5, num_actions=6),
        "thirty-states": _make_lock_task(good_states=29),
        "side-chain": _make_lock_task(side_chain=True),
        "rotated": Task(locks.make_rotated_lock),
    },
    "synthetic": {
        "diamonds": Task(_make_diamonds, 0.99),
        "twins-0": Task(partial(envs.twins, distractors=10, paid=0)),
        "twins-1": Task(partial(envs.twins, distractors=10, paid=1)),
        "corridors": Task(locks.make_corridors),
        "random": Task(envs.random_block_mdp, evaluation_episodes=100_000),
        "rare-reward": Task(locks.make_rare_reward, evaluation_episodes=500_000),
    },
    "gymnasium": {
        "cliff-walking": _make_toy_text_task("CliffWalking-v1", 20, 100),
        "taxi": _make_toy_text_task("Taxi-v4", 25, 1000),
        "frozen-lake": _make_toy_text_task("FrozenLake8x8-v1", 100, 5000),
        "door-key-5": Task(partial(external_tasks.make_door_key, size=5, horizon=20), 0.95, 20),
        "door-key-8": Task(partial(external_tasks.make_door_key, size=8, horizon=40), 0.95, 20),
    },
    "gymnax": {
        "four-rooms": Task(external_tasks.make_four_rooms, evaluation_episodes=20_000),
        "deep-sea": Task(external_tasks.make_deep_sea, evaluation_episodes=100),
    },
    "pixels": {
        "pixel-world": Task(envs.pixel_world),
        "nine-mazes": Task(mazes.make_nine_mazes),
        "digit-maze": Task(mazes.make_digit_maze),
        "digit-maze-slip": Task(partial(mazes.make_digit_maze, slip=0.15)),
        "pixel-door-key": Task(mazes.make_pixel_door_key),
        "pixel-door-key-slip": Task(partial(mazes.make_pixel_door_key, slip=0.15)),
    },
}

TASKS = {name: task for group in _GROUPS.values() for name, task in group.items()}
"""The built-in tasks, by name."""

SUITES = {name: tuple(group) for name, group in _GROUPS.items()} | {"all": tuple(TASKS)}
"""The names of the tasks in each suite."""
