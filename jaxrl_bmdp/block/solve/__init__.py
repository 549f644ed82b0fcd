"""`solve`, the default learner for Block MDPs."""

from jaxrl_bmdp.block.solve.algorithm import Solve, solve
from jaxrl_bmdp.block.solve.config import SolveConfig
from jaxrl_bmdp.block.solve.offline import solve_offline
from jaxrl_bmdp.block.solve.solution import Solution
from jaxrl_bmdp.core.measurement import ValueBounds

__all__ = ["Solution", "Solve", "SolveConfig", "ValueBounds", "solve", "solve_offline"]
