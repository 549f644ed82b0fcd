"""The diabolical combination lock, as the MusIK authors' code has it, and its variants."""

from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_bmdp._utils.compilation import jit
from jaxrl_bmdp._utils.random import make_instance_key
from jaxrl_bmdp.core.tabular import LatentModel
from jaxrl_bmdp.core.validation import check_key, check_size
from jaxrl_bmdp.envs.emissions import Hadamard
from jaxrl_bmdp.envs.layered import (
    Appearance,
    BlockMDP,
    BlockMDPState,
    attach_emission,
    check_model_size,
)
from jaxrl_bmdp.io.tags import stored

_SIMPLEX_TEMPERATURE = 0.2


def comb_lock(
    key: Array,
    *,
    horizon: int,
    num_actions: int = 10,
    good_states: int = 2,
    dense: bool = False,
    side_chain: bool = False,
    **appearance: Unpack[Appearance],
) -> BlockMDP:
    """Samples a lock with `good_states` good states and one absorbing dead state in each layer.

    Each good state has one correct action, which leads to a uniformly sampled good state. Any
    other action leads to the dead state, with reward 0.1 or 0 at random. The last correct action
    has reward 1.

    Args:
        dense: Each earlier correct action has reward 0.1, and incorrect actions have none.
        side_chain: Adds two states. One incorrect first action enters a chain that continues
            at each step with probability 1/2. The other state is unreachable.
        **appearance: See `Appearance`.

    >>> env = comb_lock(jax.random.key(0), horizon=100)
    >>> env.num_states, env.reset(jax.random.key(1))[0].shape
    (3, (128,))
    """
    sizes = (
        check_size("horizon", horizon),
        check_size("good_states", good_states),
        check_size("num_actions", num_actions, minimum=2),
    )
    check_model_size(sizes[0], sizes[1] + 3, sizes[2])
    model, reward_chance = _build_lock_model(check_key(key), sizes, bool(dense), bool(side_chain))
    return attach_emission(model, reward_chance, appearance)


@jit(static_argnums=(1, 2, 3))
def _build_lock_model(
    key: Array, sizes: tuple[int, int, int], dense: bool, side_chain: bool
) -> tuple[LatentModel, Array]:
    horizon, good_states, num_actions = sizes
    state = np.arange(good_states + (3 if side_chain else 1))
    good, dead, chain = (state < good_states, state == good_states, state == good_states + 1)
    layer = np.arange(horizon)[:, None, None]
    correct_actions = jax.random.randint(
        make_instance_key(key), (horizon, state.size, 1), 0, num_actions, jnp.int32
    )
    action = np.arange(num_actions)
    is_correct = good[:, None] & (action == correct_actions)
    is_incorrect = good[:, None] & ~is_correct

    transitions = jnp.where(is_correct[..., None], good / good_states, dead)
    if side_chain:
        enters_chain = (
            (layer == 0) & good[:, None] & (action == (correct_actions + 1) % num_actions)
        )
        transitions = jnp.where(enters_chain[..., None], chain, transitions)
        transitions = jnp.where(chain[:, None, None], (chain | dead) / 2, transitions)
    rewards = is_correct * np.where(
        layer == horizon - 1, 1.0, 0.1 * dense
    ) + is_incorrect * 0.05 * (not dense)
    model = LatentModel(jnp.asarray(good / good_states), transitions, rewards)
    return jax.tree.map(jnp.float32, (model, jnp.where(is_incorrect, 0.5, 1.0)))


@stored("envs.simplex_lock")
class SimplexLock(struct.PyTreeNode):
    """See `simplex_lock`."""

    lock: BlockMDP

    @property
    def horizon(self) -> int:
        return self.lock.horizon

    @property
    def num_actions(self) -> int:
        return self.lock.num_actions

    @property
    def num_states(self) -> int:
        return self.lock.num_states

    @property
    def emission(self) -> Hadamard:
        assert isinstance(self.lock.emission, Hadamard)
        return self.lock.emission

    def reset(self, key: Array) -> tuple[Array, BlockMDPState]:
        return self.lock.reset(key)

    def step(
        self, key: Array, state: BlockMDPState, action: Array
    ) -> tuple[Array, BlockMDPState, Array]:
        step_key, resample_key = jax.random.split(key)
        obs, state, reward = self.lock.step(step_key, state, action)
        entries = self.emission.entries(obs)[: self.num_states]
        latent = jax.random.categorical(resample_key, entries / _SIMPLEX_TEMPERATURE)
        return obs, state.replace(latent=latent.astype(jnp.int32)), reward


def simplex_lock(
    key: Array, *, horizon: int, num_actions: int = 10, noise: float = 0.1, distractors: int = 0
) -> SimplexLock:
    """Samples the BRIEE paper's simplex lock, which is low-rank but not a Block MDP.

    After each step, the state is resampled from the softmax of its noisy entries in the
    observation, at temperature 0.2.
    """
    return SimplexLock(
        comb_lock(
            key, horizon=horizon, num_actions=num_actions, noise=noise, distractors=distractors
        )
    )
