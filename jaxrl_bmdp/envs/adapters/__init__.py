"""Adapters for gymnax, Gymnasium and xminigrid. Each imports its library when it is called."""

from collections.abc import Callable
from typing import Any

from jaxrl_bmdp._utils.extras import import_extra
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.validation import check_env, check_size


def _check_reset_seed(reset_seed: int | None) -> int | None:
    return None if reset_seed is None else check_size("reset_seed", reset_seed, minimum=0)


def from_gymnax(env: Any, params: Any = None, *, horizon: int) -> Environment:
    """Adapts a gymnax environment with discrete actions.

    It calls the environment's own `reset` and `step`, with the automatic reset disabled. The
    result's `is_terminal` and `is_truncated` report the environment's two flags.

    Args:
        params: The environment's parameters; by default, its `default_params`.

    >>> import gymnax
    >>> env = from_gymnax(*gymnax.make("DeepSea-bsuite", size=5), horizon=5)
    >>> env.horizon, env.num_actions
    (5, 2)
    """
    import_extra("gymnax", "gymnax")
    from jaxrl_bmdp.envs.adapters.gymnax import FromGymnax

    return FromGymnax.create(env, params, check_size("horizon", horizon))


def from_gymnasium(
    make_env: Callable[[], Any],
    *,
    horizon: int,
    reset_seed: int | None = None,
    max_simulators: int | None = None,
    use_action_mask: bool = True,
) -> Any:
    """Adapts a Gymnasium simulator with discrete actions, which stays on the host.

    A batch of episodes makes one callback a step, and each episode has a simulator of its own.
    Episodes end as in `from_gymnax`. It works under `jit` and `vmap`, but not
    with gradients or several devices. The simulators are closed by the result's `close()`, at the
    end of a `with` block on it, or when it is garbage-collected.

    Args:
        make_env: Builds one simulator, which must draw its randomness from `reset(seed=...)`.
            This call plays a few episodes twice to check that.
        reset_seed: Starts every episode from `reset(seed=reset_seed)`, which fixes a random
            layout. Its generators of NumPy and `random` are then reseeded, so that transitions
            remain random.
        max_simulators: How many may exist at once; by default, as many as fit in 1 GiB. A larger
            batch shares them, by replaying episodes from the start.
        use_action_mask: Whether a masked action is replaced by the next allowed one, if the
            simulator has `info["action_mask"]`, `obs["action_mask"]` or `action_masks()`.

    >>> import gymnasium
    >>> from_gymnasium(lambda: gymnasium.make("FrozenLake-v1"), horizon=20).num_actions
    4
    """
    import_extra("gymnasium", "gymnasium")
    from jaxrl_bmdp.envs.adapters.callbacks import FromGymnasium
    from jaxrl_bmdp.envs.adapters.simulators import Simulators

    horizon, reset_seed = check_size("horizon", horizon), _check_reset_seed(reset_seed)
    if max_simulators is not None:
        max_simulators = check_size("max_simulators", max_simulators)
    return FromGymnasium(Simulators(make_env, horizon, max_simulators, reset_seed, use_action_mask))


def from_xminigrid(
    env: Any,
    params: Any,
    *,
    horizon: int,
    reset_seed: int | None = None,
    fully_observed: bool = False,
) -> Environment:
    """Adapts an XLand-MiniGrid environment. Episodes end as in `from_gymnax`.

    Args:
        params: The environment's parameters, as `xminigrid.make` returns them.
        reset_seed: Starts every episode from `jax.random.key(reset_seed)`, which fixes the layout.
        fully_observed: Replaces the agent's partial view by one vector: the whole grid, the
            agent's one-hot row, column and direction, and the tile that it carries.

    >>> import xminigrid
    >>> from_xminigrid(*xminigrid.make("MiniGrid-DoorKey-5x5"), horizon=20).num_actions
    6
    """
    import_extra("xminigrid", "xminigrid")
    from jaxrl_bmdp.envs.adapters.xminigrid import FromXMiniGrid

    horizon, reset_seed = check_size("horizon", horizon), _check_reset_seed(reset_seed)
    return FromXMiniGrid.create(env, params, horizon, reset_seed, bool(fully_observed))


def to_gymnax(env: Environment) -> tuple[Any, Any]:
    """Returns `env` as a gymnax environment and its parameters; see `to_gymnasium`."""
    import_extra("gymnax", "gymnax")
    from jaxrl_bmdp.envs.adapters.gymnax import ToGymnax

    exported = ToGymnax(check_env(env))
    return exported, exported.default_params


def to_gymnasium(env: Environment) -> Any:
    """Returns `env` as a `gymnasium.Env`.

    `terminated` and `truncated` report `env.is_terminal` and `env.is_truncated`, and the horizon
    truncates. An environment with neither member terminates at the horizon.

    >>> import jax
    >>> import jaxrl_bmdp as jb
    >>> lock = to_gymnasium(jb.envs.comb_lock(jax.random.key(0), horizon=4))
    >>> lock.reset(seed=0)[0].shape, lock.action_space
    ((8,), Discrete(10))
    """
    import_extra("gymnasium", "gymnasium")
    from jaxrl_bmdp.envs.adapters.gymnasium import ToGymnasium

    return ToGymnasium(check_env(env))
