"""A pool of Gymnasium simulators as an `Environment`, through host callbacks."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp.envs.adapters.simulators import SEED_WORDS, Simulators
from jaxrl_bmdp.io.tags import stored


class SimulatorState(struct.PyTreeNode):
    """An episode in progress.

    Attributes:
        history: `[2 + H]` uint32: two words of the seed, then the actions, of which the first
            `layer` have been taken.
        end_flags: `[2]` whether the simulator has terminated and truncated the episode.
    """

    history: Array
    layer: Array
    obs: Array
    end_flags: Array


@stored("envs.from_gymnasium")
class FromGymnasium(struct.PyTreeNode):
    """A Gymnasium simulator as an `Environment`; see `from_gymnasium`. It is a context manager."""

    simulators: Simulators = struct.field(pytree_node=False)

    @property
    def horizon(self) -> int:
        return self.simulators.horizon

    @property
    def num_actions(self) -> int:
        return self.simulators.num_actions

    def reset(self, key: Array) -> tuple[Array, SimulatorState]:
        pool = self.simulators
        seed = jax.random.bits(key, (SEED_WORDS,), jnp.uint32)
        obs = jax.pure_callback(pool.reset, pool.encoder.spec, seed, vmap_method="broadcast_all")
        history = jnp.pad(seed, (0, self.horizon))
        return obs, SimulatorState(history, jnp.zeros((), jnp.int32), obs, jnp.zeros(2, bool))

    def step(
        self, key: Array, state: SimulatorState, action: Array
    ) -> tuple[Array, SimulatorState, Array]:
        pool = self.simulators
        history = state.history.at[SEED_WORDS + state.layer].set(jnp.uint32(action))
        specs = jax.ShapeDtypeStruct((), np.float32), jax.ShapeDtypeStruct((2,), bool)
        obs, reward, end_flags = jax.pure_callback(
            pool.step,
            (pool.encoder.spec, *specs),
            history,
            jnp.where(state.end_flags.any(), self.horizon, state.layer),
            state.obs,
            vmap_method="broadcast_all",
        )
        end_flags |= state.end_flags
        return obs, SimulatorState(history, state.layer + 1, obs, end_flags), reward

    def is_terminal(self, state: SimulatorState) -> Array:
        return state.end_flags[..., 0]

    def is_truncated(self, state: SimulatorState) -> Array:
        return state.end_flags[..., 1]

    def close(self) -> None:
        """Closes the simulators now, and not at garbage collection or exit."""
        self.simulators.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
