"""Conversions for POMDP models, plans and policies, and for `pomdp.solve`."""

import math
from typing import Any

from jaxrl_bmdp.io.migrations.tables import CheckpointTable, ClassTable, rename_fields
from jaxrl_bmdp.io.nodes import Node


def _convert_model(fields: dict[str, Any]) -> Node:
    """Version 1 stored a discount without applying it, so its values are those of discount 1."""
    return Node("pomdp.model", fields | {"discount": 1.0})


def _convert_plan(fields: dict[str, Any]) -> Node:
    """Version 1 had no upper bound, but the value of an exact plan is one."""
    value = fields["value"]
    upper_bound = value if fields["exact"] else 0 * value + math.inf
    return Node("pomdp.plan", fields | {"upper_bound": upper_bound})


CLASSES: ClassTable = {
    (
        "Model(action_names, basis, discount, emissions, first_emissions, horizon, "
        "observation_names, rewards, start, state_names, transitions)"
    ): _convert_model,
    "Plan(exact, policy, value)": _convert_plan,
    "Gaussians(means, scales)": "pomdp.gaussians",
    "LowRank(factors, horizon, moves, noise, payoffs, start)": "pomdp.low_rank",
    "PolicyGraph(actions, edges)": "pomdp.policy_graph",
    "BeliefPolicy(actions, model, vectors)": "pomdp.belief_policy",
    "Mixture(policies, weights)": "pomdp.mixture",
}

_REMOVED_THRESHOLDS = (
    "random_actions step_size search_chunks search_states refit_iterations refit_chunks "
    "final_iterations final_chunks persistence merge_chunks shared_bonus early_episodes "
    "search_entries stage_growth max_test_episodes reward_bins points final_points"
)

VERSION_2_CLASSES: ClassTable = {
    "pomdp.solve.config": rename_fields(
        "pomdp.solve.config", **dict.fromkeys(_REMOVED_THRESHOLDS.split())
    ),
    "pomdp.fit_test_config": rename_fields("pomdp.fit_test_config", max_lag=None),
}

VERSION_2_CHECKPOINTS: CheckpointTable = {}
