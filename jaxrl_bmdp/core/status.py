"""How a run ended. Nothing can be raised under `jit`, so every result carries a `Status`."""

import enum

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.control_flow import get_namespace, is_traced, to_host
from jaxrl_bmdp.io.tags import stored


class Code(enum.IntEnum):
    """The values of `Status.code`."""

    OK = 0
    NOT_FINITE = 1
    STALLED = 2
    CONTRADICTED = 3
    TOO_FEW_STATES = 4
    OUT_OF_RANGE = 5
    WINDOW_TOO_SHORT = 6
    DIVERGED = 7
    INVALID_PRIORITIES = 8
    NOT_MARKOV = 9
    UNBOUNDED_STATES = 10
    UNCERTAIN = 11
    INVALID_ACTION = 12
    CONTINUOUS_STATES = 13


_MESSAGES = {
    Code.NOT_FINITE: "env gave an observation or a reward that is NaN or infinite; "
    "make env.reset and env.step return finite values",
    Code.STALLED: "exploration stalled: the data do not show that anything was learned from "
    "here on; allow more episodes, or pass a decoder that suits the observations",
    Code.CONTRADICTED: "fresh episodes contradict what was learned, so the model is wrong; "
    "allow more episodes, or raise num_states if you set it",
    Code.TOO_FEW_STATES: "the data show more states than num_states allows; raise num_states",
    Code.OUT_OF_RANGE: "env gave an integer observation outside the declared range; "
    "number observations from 0, and raise num_states or num_observations to cover them",
    Code.WINDOW_TOO_SHORT: "no model fits the data; raise future or num_states",
    Code.DIVERGED: "training diverged; pass an optimizer with a lower learning rate",
    Code.INVALID_PRIORITIES: "exploration.compute_priorities returned a negative or non-finite "
    "value; make it return finite, non-negative priorities, also for visit counts of 0",
    Code.NOT_MARKOV: "the history predicts what the current observation does not, so this is not "
    "a Block MDP, and a policy with memory may earn more; use a POMDP learner such as pomdp.solve",
    Code.UNBOUNDED_STATES: "new states keep appearing, as when a layout is redrawn for each "
    "episode; fix the layout, or pass num_states",
    Code.UNCERTAIN: "the policy may be good, and value_bounds holds what it earned, but the "
    "episodes do not exclude a better one; allow more episodes",
    Code.CONTINUOUS_STATES: "the states are continuous, since the observations never repeat and "
    "change smoothly, so no finite set of codes is Markov; discretize the observations, or use a "
    "learner for continuous control",
    Code.INVALID_ACTION: "policy returned an action outside range(env.num_actions); "
    "use the policy with the environment that it was made for",
}
_OFFLINE_MESSAGES = {
    Code.OK: "the value bounds are estimates from logged episodes; evaluate measures the policy",
    Code.STALLED: "the logged episodes do not tell any two states apart; "
    "pass a decoder that suits the observations, or logs with more varied actions",
    Code.UNCERTAIN: "the policy may be good, but the value bounds are estimates, and the logs lack "
    "the data to exclude a better one; evaluate measures the policy, and logs with more varied "
    "actions would narrow the estimates",
}
_OUTCOMES = {Code.OK: "ok"} | dict.fromkeys(
    (Code.UNCERTAIN, Code.NOT_MARKOV, Code.CONTINUOUS_STATES), "not certified"
)
_BAD_INPUT = (Code.NOT_FINITE, Code.OUT_OF_RANGE, Code.INVALID_PRIORITIES, Code.INVALID_ACTION)


@stored("core.status")
class Status(struct.PyTreeNode):
    """The first failure of a run, if it had one.

    Attributes:
        code: A `Code`, as an integer array.
        layer: The layer at which the run failed, or -1 if the failure has no layer.
        is_offline: Whether the run learned from logged episodes, and so measured nothing.
    """

    code: Array
    layer: Array
    is_offline: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def healthy(cls) -> Status:
        """The status of a run in which nothing has failed."""
        return cls(code=jnp.zeros((), jnp.int32), layer=jnp.full((), -1, jnp.int32))

    @property
    def ok(self) -> Array:
        """Whether nothing failed."""
        return self.code == Code.OK.value

    @property
    def is_misspecified(self) -> Array:
        """Whether the run failed for another reason than a lack of data."""
        return ~self.ok & (self.code != Code.UNCERTAIN.value)

    @property
    def message(self) -> str:
        """The status as text. Not available under `jit`."""
        codes = np.asarray(self.code)
        if codes.ndim:
            return f"{np.sum(codes == Code.OK)} of {codes.size} ok"
        code = Code(int(codes))
        text = (_MESSAGES | _OFFLINE_MESSAGES if self.is_offline else _MESSAGES).get(code)
        outcome = _OUTCOMES.get(code, "failed")
        location = f" at layer {int(self.layer)}" if self.layer >= 0 else ""
        return f"{outcome}{location}: {text}" if text else outcome

    def flag(self, failed: ArrayLike, code: Code, layer: ArrayLike) -> Status:
        """Records `code` at `layer` if `failed`, unless an earlier failure is recorded."""
        status, failed, layer = values = to_host((self, failed, layer))
        xp, is_first = get_namespace(values), status.ok & failed
        return self.replace(
            code=xp.where(is_first, code.value, status.code).astype(np.int32),
            layer=xp.where(is_first, layer, status.layer).astype(np.int32),
        )

    def flag_not_finite(self, layer: ArrayLike, *data: Array) -> Status:
        """Records `Code.NOT_FINITE` if any of the environment's `data` is NaN or infinite."""
        finite = jnp.stack([jnp.isfinite(array).all() for array in data]).all()
        return self.flag(~finite, Code.NOT_FINITE, layer)

    def raise_on_bad_input(self) -> None:
        """Raises `ValueError` if the failure is the caller's input and not the learner's.

        A traced status raises nothing.
        """
        if not is_traced(self) and int(self.code) in _BAD_INPUT:
            raise ValueError(self.message)
