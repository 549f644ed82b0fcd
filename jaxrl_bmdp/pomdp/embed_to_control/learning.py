"""`etc`: validates its arguments, and runs Embed to Control."""

import math
from typing import Literal, Unpack

import jax
from jax import Array

from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp.core import driver
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.validation import check_env, check_size, get_observation_spec
from jaxrl_bmdp.pomdp.embed_to_control.algorithm import Etc, has_real_observations
from jaxrl_bmdp.pomdp.embed_to_control.config import EtcConfig
from jaxrl_bmdp.pomdp.embed_to_control.networks import Networks
from jaxrl_bmdp.pomdp.embed_to_control.oracles import ORACLES, Oracle
from jaxrl_bmdp.pomdp.embed_to_control.results import EtcResult
from jaxrl_bmdp.pomdp.embed_to_control.rewards import RewardFunction

MAX_STATES = 128
MAX_STORED_VALUES = 2**28


def _count_symbols(
    env: Environment, num_states: int, num_observations: int | None, num_components: int | None
) -> int:
    """The number of symbols. Refuses sizes that do not apply to the observations of `env`."""
    spec = get_observation_spec(env)
    if has_real_observations(env):
        if num_observations is not None:
            raise ValueError(
                f"num_observations is for integer observations, but env returns {spec.dtype}; "
                "omit it, or make env return integers"
            )
        default = num_states + 2
        return check_size("num_components", default if num_components is None else num_components)
    if num_components is not None:
        raise ValueError("num_components is for real observations; pass only num_observations")
    if spec.size != 1:
        raise ValueError(
            f"env returns integer observations of shape {list(spec.shape)}; "
            "make it return one integer a step, or floats"
        )
    if num_observations is None:
        raise ValueError("env returns integer observations, so num_observations is needed")
    return check_size("num_observations", num_observations)


def _check_sizes(algorithm: Etc, env: Environment) -> None:
    """Refuses a run that exceeds a size limit, or whose budget is less than one iteration."""
    windows, episodes = algorithm.get_windows(env), algorithm.episodes
    if algorithm.num_states > MAX_STATES:
        raise ValueError(f"num_states is {algorithm.num_states:,}, and the limit is {MAX_STATES}")
    windows.check_size("num_components" if has_real_observations(env) else "num_observations")
    if episodes < windows.count:
        raise ValueError(
            f"episodes is {episodes:,}, but playing every window once takes {windows.count:,}; "
            "raise episodes, or lower future or past"
        )
    value_count = episodes * (env.horizon + 1) * (get_observation_spec(env).size + 2)
    if value_count > MAX_STORED_VALUES:
        raise ValueError(
            f"storing {episodes:,} episodes takes {value_count:,} numbers, and the limit is "
            f"{MAX_STORED_VALUES:,}; lower episodes"
        )


def _check_reward(reward: RewardFunction, env: Environment) -> None:
    if not callable(reward):
        raise TypeError(f"reward must be a function of one observation, but is {reward!r}")
    if (output := jax.eval_shape(lambda obs: reward(obs), get_observation_spec(env))).size != 1:
        raise ValueError(f"reward must return a scalar, but returned shape {list(output.shape)}")


def etc(
    key: Array,
    env: Environment,
    *,
    num_states: int,
    episodes: int,
    num_observations: int | None = None,
    future: int = 1,
    past: int = 1,
    reward: RewardFunction | None = None,
    num_components: int | None = None,
    networks: Networks | None = None,
    oracle: Literal["likelihood", "rkhs", "adversarial"] | Oracle = "likelihood",
    radius: Literal["calibrated", "theorem"] | float = "calibrated",
    optimism: float = 1.0,
    config: EtcConfig | None = None,
    **options: Unpack[driver.RunOptions],
) -> EtcResult:
    """Learns a POMDP by Embed to Control.

    This is the paper's Algorithm 2 for integer observations, and its Algorithm 1 for real ones.
    It explores only by maximising the value over its confidence set.

    Args:
        num_states: The hidden states of one layer, or the rank d for real observations.
        episodes: The budget. As many whole iterations as fit in it are played.
        num_observations: For integer observations, how many there are.
        future: The paper's k: how many actions it takes to distinguish the states.
        past: The paper's l: how many actions before a layer are forced.
        reward: The paper's known reward, as a function of one observation. It replaces the rewards
            of `env`: an action's reward is that of the observation after it.
        num_components: For real observations, the number of latent states, each of which has an
            emission density. By default `num_states + 2`.
        networks: For real observations, the modules of Definition 3.2 and their training.
        oracle: For real observations: "likelihood", "rkhs", "adversarial", or your own `Oracle`.
        radius: The confidence set's: "calibrated", "theorem", or a number β for β / √t.
        optimism: Multiplies the distance from the fitted model's loss to the radius. At 0 the set
            is empty, and exploration follows the fitted model.
        config: Thresholds, and the budget of the search.

    >>> import jax
    >>> from jaxrl_bmdp import pomdp
    >>> env = pomdp.tiger(horizon=5)
    >>> result = etc(jax.random.key(0), env, num_states=2, num_observations=2, episodes=5000)
    >>> round(float(pomdp.value(env, result.policy)), 1)
    3.6
    """
    env, num_states = check_env(env), check_size("num_states", num_states)
    if radius not in ("calibrated", "theorem") and (isinstance(radius, str) or not radius >= 0):
        raise ValueError(f'radius must be "calibrated", "theorem" or at least 0, but is {radius!r}')
    if not is_traced(optimism) and not 0 <= optimism < math.inf:
        raise ValueError(f"optimism must be a finite number of at least 0, but is {optimism}")
    oracle_function = ORACLES.get(oracle) if isinstance(oracle, str) else oracle
    if not callable(oracle_function):
        raise ValueError(f"oracle must be a function or one of {list(ORACLES)}, but is {oracle!r}")
    if reward is not None:
        _check_reward(reward, env)
    algorithm = Etc(
        num_states=num_states,
        num_symbols=_count_symbols(env, num_states, num_observations, num_components),
        episodes=check_size("episodes", episodes),
        future=check_size("future", future, 0),
        past=check_size("past", past),
        radius=radius,
        oracle=oracle_function,
        optimism=optimism * 1.0,
        reward=reward,
        networks=networks or Networks(),
        config=config or EtcConfig(),
    )
    _check_sizes(algorithm, env)
    if networks is not None:
        if not has_real_observations(env):
            raise ValueError("networks is for real observations, but env returns integers")
        networks.check_modules(get_observation_spec(env), algorithm.num_symbols)
    return driver.run(algorithm, key, env, **options)
