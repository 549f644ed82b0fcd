"""Action and observation spaces, for both gymnax and Gymnasium."""

from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_bmdp.core.validation import get_observation_spec
from jaxrl_bmdp.envs.emissions import Hadamard, Tabular

MASK_KEY = "action_mask"


def replace_masked_action(mask: Any, action: Any) -> Any:
    """The first action that the boolean `[A]` `mask` allows, counting cyclically from `action`.

    >>> mask = np.array([False, True, True, False])
    >>> [int(replace_masked_action(mask, action)) for action in range(4)]
    [1, 1, 2, 1]
    """
    distances = (np.arange(len(mask), dtype=np.int32) - action) % len(mask)
    return (distances + len(mask) * (~mask).astype(np.int32)).argmin()


def count_actions(name: str, space: Any, spaces: ModuleType) -> int:
    """The size of `space`, if it is the `Discrete` of that library's `spaces` module."""
    if not isinstance(space, spaces.Discrete):
        raise ValueError(
            f"{name} must have Discrete actions, but its action space is a {type(space).__name__}; "
            "wrap it so that an integer indexes a list of continuous or compound actions"
        )
    return int(space.n)


def make_observation_space(env: Any, discrete_type: type, box_type: type) -> Any:
    """A `Discrete` or `Box` space that contains every observation of the checked `env`."""
    spec, emission = get_observation_spec(env), getattr(env, "emission", None)
    if isinstance(emission, Tabular):
        return discrete_type(env.num_states)
    if spec.shape == () and (count := getattr(env, "num_observations", None)):
        return discrete_type(count)
    if spec.dtype == bool:
        return box_type(0, 1, spec.shape, spec.dtype.type)
    if jnp.issubdtype(spec.dtype, jnp.integer):
        bounds = np.array([np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max], spec.dtype)
    else:
        high = emission.compute_magnitude_bound() if isinstance(emission, Hadamard) else np.inf
        bounds = np.array([-high, high], spec.dtype)
    return box_type(*bounds, spec.shape, spec.dtype.type)
