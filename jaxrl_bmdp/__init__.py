"""Exploration with representation learning in JAX: MusIK and Embed to Control."""

from jaxrl_bmdp import analysis, benchmark, envs, plot, pomdp
from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.block.baselines.briee import briee
from jaxrl_bmdp.block.baselines.homer import Homer, homer
from jaxrl_bmdp.block.baselines.lsvi import lsvi_ucb
from jaxrl_bmdp.block.exploration import Exploration
from jaxrl_bmdp.block.ikdp import ikdp_step
from jaxrl_bmdp.block.musik import MusIK, musik
from jaxrl_bmdp.block.musik_comp import MusIKComp, musik_comp
from jaxrl_bmdp.block.musik_tab import MusIKTab, musik_tab
from jaxrl_bmdp.block.psdp import PSDP, psdp
from jaxrl_bmdp.block.solve import Solution, Solve, SolveConfig, ValueBounds, solve, solve_offline
from jaxrl_bmdp.block.thresholds import Thresholds
from jaxrl_bmdp.core.driver import run
from jaxrl_bmdp.core.policies import OpenLoop, Uniform, switch
from jaxrl_bmdp.core.protocols import Cover, Environment, Policy
from jaxrl_bmdp.core.rollout import evaluate, rollout
from jaxrl_bmdp.core.sharding import split_episodes, sweep
from jaxrl_bmdp.core.status import Code, Status
from jaxrl_bmdp.core.tabular import LatentModel
from jaxrl_bmdp.core.training import Training
from jaxrl_bmdp.core.trajectories import Trajectories
from jaxrl_bmdp.io.serialization import load, save
from jaxrl_bmdp.pomdp import etc
from jaxrl_bmdp.representation.objectives import (
    Contrastive,
    EncodedBatch,
    InverseKinematics,
    Objective,
)

__all__ = [
    "PSDP",
    "Code",
    "Contrastive",
    "Cover",
    "EncodedBatch",
    "Environment",
    "Exploration",
    "Homer",
    "InverseKinematics",
    "LatentModel",
    "MusIK",
    "MusIKComp",
    "MusIKTab",
    "Objective",
    "OpenLoop",
    "Policy",
    "Solution",
    "Solve",
    "SolveConfig",
    "Status",
    "Thresholds",
    "Training",
    "Trajectories",
    "Uniform",
    "ValueBounds",
    "analysis",
    "benchmark",
    "briee",
    "envs",
    "etc",
    "evaluate",
    "homer",
    "ikdp_step",
    "load",
    "lsvi_ucb",
    "musik",
    "musik_comp",
    "musik_tab",
    "plot",
    "pomdp",
    "psdp",
    "rollout",
    "run",
    "save",
    "solve",
    "solve_offline",
    "split_episodes",
    "sweep",
    "switch",
    "take",
]
