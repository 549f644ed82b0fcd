"""The protocols for environments, policies and covers.

Each protocol describes one episode, and the library vmaps it. They are structural: a class of
your own needs no base class.
"""

from collections.abc import Callable
from typing import Protocol

from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.trees import PyTree

type Reward = Callable[[Array, Array, Array, Array], Array]
"""A user-defined reward, as a function of `(layer, obs, action, next_obs)`."""

END_PREDICATES = ("is_terminal", "is_truncated")
"""The optional members of an `Environment` that end an episode before the horizon."""


class Environment(Protocol):
    """An episodic environment with `horizon` actions an episode.

    An observation is one array, of any shape and dtype. The state is opaque to learners. An
    optional attribute `discount`, from 0 to 1, weights the reward of step t by `discount**t` in
    returns.

    Two optional methods map a state to a boolean scalar: `is_terminal(state)` for the end of the
    task, and `is_truncated(state)` for an interruption such as a time limit. Once either is true,
    the rollout repeats the observation with reward 0, and discards what `step` returns.
    """

    @property
    def horizon(self) -> int:
        """The number of actions in an episode (H). Nothing steps past it."""

    @property
    def num_actions(self) -> int:
        """The number of actions (A)."""

    def reset(self, key: Array) -> tuple[Array, PyTree]:
        """Returns the first observation and state."""

    def step(self, key: Array, state: PyTree, action: Array) -> tuple[Array, PyTree, Array]:
        """Returns the next observation, the next state and the reward."""


def get_discount(env: Environment) -> ArrayLike:
    """The discount factor of `env`, which is 1 unless it has the attribute `discount`."""
    return getattr(env, "discount", 1.0)


class Policy(Protocol):
    """A policy, whose memory may be any pytree."""

    def init(self, key: Array) -> PyTree:
        """Returns the memory at the start of an episode."""

    def act(self, key: Array, memory: PyTree, obs: Array, layer: Array) -> tuple[Array, PyTree]:
        """Returns the action after `layer` earlier ones, and the next memory."""


class Cover(Protocol):
    """For each layer, policies that together reach its states."""

    @property
    def horizon(self) -> int:
        """The number of layers."""

    @property
    def num_states(self) -> int:
        """The number of policies for each layer."""

    def policy(self, layer: ArrayLike, index: ArrayLike) -> Policy:
        """Returns the policy that reaches target `index` in `layer` actions, then acts uniformly.

        Both arguments may be traced.
        """
