"""POMDPs: known models, planning, `.pomdp` files, and Embed to Control."""

from jaxrl_bmdp.pomdp.basis import Basis
from jaxrl_bmdp.pomdp.construction import make_model
from jaxrl_bmdp.pomdp.embed_to_control.algorithm import Etc
from jaxrl_bmdp.pomdp.embed_to_control.confidence import ConfidenceSet
from jaxrl_bmdp.pomdp.embed_to_control.config import EtcConfig
from jaxrl_bmdp.pomdp.embed_to_control.learning import etc
from jaxrl_bmdp.pomdp.embed_to_control.networks import Networks
from jaxrl_bmdp.pomdp.embed_to_control.oracles import (
    Adversarial,
    KernelEmbedding,
    MaximumLikelihood,
    Oracle,
)
from jaxrl_bmdp.pomdp.embed_to_control.representation import Representation
from jaxrl_bmdp.pomdp.embed_to_control.results import EtcResult, History
from jaxrl_bmdp.pomdp.formats.policy_files import read_policy, write_policy
from jaxrl_bmdp.pomdp.formats.reader import read
from jaxrl_bmdp.pomdp.formats.tokens import FormatError
from jaxrl_bmdp.pomdp.formats.writer import write
from jaxrl_bmdp.pomdp.gaussians import Gaussians
from jaxrl_bmdp.pomdp.goodness_of_fit import FitTestConfig
from jaxrl_bmdp.pomdp.low_rank import LowRank
from jaxrl_bmdp.pomdp.matrices import SparseMatrices
from jaxrl_bmdp.pomdp.model import Model
from jaxrl_bmdp.pomdp.operators import (
    bellman_loss,
    bellman_operator,
    density_maps,
    embedding,
    first_density,
    forward_emission,
    future_sufficiency,
    past_sufficiency,
    pseudo_inverse,
    window_density,
)
from jaxrl_bmdp.pomdp.planning.planner import plan
from jaxrl_bmdp.pomdp.planning.results import Plan
from jaxrl_bmdp.pomdp.policies import BeliefPolicy, Mixture, PolicyGraph, occupancy, value
from jaxrl_bmdp.pomdp.problems import beacons, noisy_lock, overcomplete, tiger
from jaxrl_bmdp.pomdp.solve.algorithm import Solve, solve
from jaxrl_bmdp.pomdp.solve.config import SolveConfig
from jaxrl_bmdp.pomdp.solve.state import Solution

__all__ = [
    "Adversarial",
    "Basis",
    "BeliefPolicy",
    "ConfidenceSet",
    "Etc",
    "EtcConfig",
    "EtcResult",
    "FitTestConfig",
    "FormatError",
    "Gaussians",
    "History",
    "KernelEmbedding",
    "LowRank",
    "MaximumLikelihood",
    "Mixture",
    "Model",
    "Networks",
    "Oracle",
    "Plan",
    "PolicyGraph",
    "Representation",
    "Solution",
    "Solve",
    "SolveConfig",
    "SparseMatrices",
    "beacons",
    "bellman_loss",
    "bellman_operator",
    "density_maps",
    "embedding",
    "etc",
    "first_density",
    "forward_emission",
    "future_sufficiency",
    "make_model",
    "noisy_lock",
    "occupancy",
    "overcomplete",
    "past_sufficiency",
    "plan",
    "pseudo_inverse",
    "read",
    "read_policy",
    "solve",
    "tiger",
    "value",
    "window_density",
    "write",
    "write_policy",
]
