"""The point-based backup, for every horizon. It accepts JAX, NumPy and SciPy arrays.

An alpha vector holds the value, from each state, of one conditional plan: an action, and an edge
to the next plan for each observation. The backup of a belief is the best such plan for it.
"""

from typing import Any, NamedTuple


class Dynamics(NamedTuple):
    """The effect of one action, from K states to K' states and O observations.

    Attributes:
        transitions: `[K, K']`, dense or sparse.
        emissions: `[O, K']`.
    """

    transitions: Any
    emissions: Any


def predict_joints(dynamics: Dynamics, beliefs: Any) -> Any:
    """`[N, O, K']` the probability of each observation and next state, from `[N, K]` beliefs."""
    return (beliefs @ dynamics.transitions)[:, None] * dynamics.emissions


def project_vectors(dynamics: Dynamics, vectors: Any, edges: Any) -> Any:
    """`[N, K]` the expected value of following `[N, O]` `edges` to the `[M, K']` `vectors`."""
    return (vectors[edges] * dynamics.emissions).sum(1) @ dynamics.transitions.mT


def back_up_beliefs(dynamics: Dynamics, beliefs: Any, vectors: Any) -> tuple[Any, Any]:
    """Selects the best of `[M, K']` `vectors` after each observation, for `[N, K]` `beliefs`.

    Returns:
        The `[N, K]` result of `project_vectors`, and the `[N, O]` edges.
    """
    joints = predict_joints(dynamics, beliefs)
    # An observation that a belief excludes is possible under others that will use the same vector.
    joints += (joints.sum(-1, keepdims=True) == 0) * dynamics.emissions
    values = joints.reshape(-1, joints.shape[-1]) @ vectors.mT
    edges = values.argmax(-1).reshape(joints.shape[:2])
    return project_vectors(dynamics, vectors, edges), edges
