"""Built-in Block MDPs, the parts to build your own, and adapters."""

from jaxrl_bmdp.envs.adapters import (
    from_gymnasium,
    from_gymnax,
    from_xminigrid,
    to_gymnasium,
    to_gymnax,
)
from jaxrl_bmdp.envs.emissions import Emission, Hadamard, Tabular
from jaxrl_bmdp.envs.layered import Appearance, BlockMDP, block_mdp, tabular
from jaxrl_bmdp.envs.lock import comb_lock, simplex_lock
from jaxrl_bmdp.envs.pixels import pixel_world
from jaxrl_bmdp.envs.synthetic import diamonds, random_block_mdp, twins

__all__ = [
    "Appearance",
    "BlockMDP",
    "Emission",
    "Hadamard",
    "Tabular",
    "block_mdp",
    "comb_lock",
    "diamonds",
    "from_gymnasium",
    "from_gymnax",
    "from_xminigrid",
    "pixel_world",
    "random_block_mdp",
    "simplex_lock",
    "tabular",
    "to_gymnasium",
    "to_gymnax",
    "twins",
]
