"""What `pomdp.solve` carries between stages, and what it returns."""

from jax import Array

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
    """The state between two stages. `mean_return` is that of the latest stage's episodes."""

    buffer: Buffer
    encoder: SymbolEncoder | None
    search: Search
    mean_return: Array


@stored("pomdp.solve.solution")
class Solution(Result):
    """What `pomdp.solve` returns.

    Attributes:
        policy: A `PolicyGraph`, which is applied to the symbols of `encoder` if there is one.
        model: The learned POMDP over symbols. Its states from `state_count` on are unreachable.
        value: The value of `policy` in `model`.
        encoder: Maps one observation to its symbol. It is `None` if observations are the symbols.
        fit_test: The evidence against `model` from the last episodes, which it was not fitted to.
        uncertainty: The range of the rewards, times the largest number of outcomes never seen
            before that any policy can expect in an episode.
        search, buffer: The counts and the episodes, from which `warm_start` continues.
    """

    policy: Policy
    model: Model
    value: Array
    encoder: SymbolEncoder | None
    fit_test: FitTest
    uncertainty: Array
    search: Search
    buffer: Buffer

    @property
    def state_count(self) -> Array:
        """The number of states that `model` uses."""
        return self.search.selected.state_count

    @property
    def is_stationary(self) -> Array:
        """Whether `model` is the same at every step."""
        return self.search.selected.is_shared
