"""What `pomdp.solve` carries between stages, and what it returns."""

from flax import struct
from jax import Array

from jaxrl_bmdp.core.measurement import ReturnStatistics, ValueBounds
from jaxrl_bmdp.core.protocols import Policy
from jaxrl_bmdp.core.results import Result, State
from jaxrl_bmdp.io.tags import stored
from jaxrl_bmdp.pomdp.goodness_of_fit import FitTest
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.solve.buffer import Buffer
from jaxrl_bmdp.pomdp.solve.encoding import SymbolEncoder
from jaxrl_bmdp.pomdp.solve.selection import Search


@stored("pomdp.solve.state")
class SolveState(State):
    """The state between two stages.

    Attributes:
        mean_return: That of the latest stage's episodes.
        returns: Those of the returned policy, which the last stage plays.
        replay_returns: Those of the best episode's actions, in the last stage.
        uniform_returns: Those of uniform actions, which every stage plays.
    """

    buffer: Buffer
    encoder: SymbolEncoder | None
    search: Search
    mean_return: Array
    returns: ReturnStatistics = struct.field(default_factory=ReturnStatistics.create)
    replay_returns: ReturnStatistics = struct.field(default_factory=ReturnStatistics.create)
    uniform_returns: ReturnStatistics = struct.field(default_factory=ReturnStatistics.create)


@stored("pomdp.solve.solution")
class Solution(Result):
    """What `pomdp.solve` returns.

    Attributes:
        policy: A `PolicyGraph`, which is applied to the symbols of `encoder` if there is one.
        model: The learned POMDP over symbols. Its states from `state_count` on are unreachable,
            except that the last state and symbol stand for the end, if episodes can end early.
        value: The value of the plan in `model`.
        encoder: Maps one observation to its symbol. It is `None` if observations are the symbols.
        fit_test: The evidence against `model` from the last episodes, which it was not fitted to.
        uncertainty: The range of the policy's rewards, times the largest number of outcomes never
            seen before that any policy can expect in an episode.
        search, buffer: The counts and the episodes, from which `warm_start` continues.
        value_bounds: The value of `policy`, measured on fresh episodes. It is `None` in a file
            from a release that did not measure it.
    """

    policy: Policy
    model: Model
    value: Array
    encoder: SymbolEncoder | None
    fit_test: FitTest
    uncertainty: Array
    search: Search
    buffer: Buffer
    value_bounds: ValueBounds | None = None

    @property
    def state_count(self) -> Array:
        """The number of states that `model` uses."""
        return self.search.selected.state_count

    @property
    def is_stationary(self) -> Array:
        """Whether `model` is the same at every step."""
        return self.search.selected.is_shared
