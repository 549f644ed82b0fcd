"""Action masks of Gymnasium simulators."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from jaxrl_bmdp.envs.adapters.spaces import MASK_KEY, replace_masked_action


class MaskedActions(gymnasium.Wrapper):
    """Replaces a masked action by the next allowed one, and terminates if none is allowed.

    The mask is the conjunction of `info["action_mask"]`, `obs["action_mask"]` and
    `action_masks()`, of those that the simulator has.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        space: Any = env.action_space
        self._first_action, self._num_actions = int(space.start), int(space.n)
        self._has_method = env.has_wrapper_attr("action_masks")
        self._mask: np.ndarray | None = None
        self._first_obs: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._first_obs, info = self.env.reset(seed=seed, options=options)
        self._mask = self._read_mask(self._first_obs, info)
        return self._first_obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._mask is not None and not self._mask[index := action - self._first_action]:
            if not self._mask.any():
                return self._first_obs, 0.0, True, False, {}
            action = int(replace_masked_action(self._mask, index)) + self._first_action
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):
            self._mask = self._read_mask(obs, info)
            terminated = self._mask is not None and not self._mask.any()
        return obs, reward, terminated, truncated, info

    def _read_mask(self, obs: Any, info: Any) -> np.ndarray | None:
        sources = [each.get(MASK_KEY) for each in (info, obs) if isinstance(each, Mapping)]
        if self._has_method:
            method = self.env.get_wrapper_attr("action_masks")
            sources.append(method() if callable(method) else method)
        conjunction = None
        for values in (np.ravel(each) for each in sources if each is not None):
            mask = values == 1
            if mask.size != self._num_actions or np.count_nonzero(values) != np.count_nonzero(mask):
                raise ValueError(
                    f"an action mask must have a 0 or 1 for each of the {self._num_actions} "
                    f"actions, but is {values}; correct it, or pass use_action_mask=False"
                )
            conjunction = mask if conjunction is None else conjunction & mask
        return conjunction
