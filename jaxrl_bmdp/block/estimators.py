"""Estimates from counts: which label reaches which code, and which codes a cover should target."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bmdp.representation.evidence import count_occurrences

# For each multiplicative effect: the axes that it is pooled over, and its prior pseudo-count.
_EFFECTS = (((1, 2), 0.1), ((1,), 0.1), ((0, 2), 0.5), ((2,), 10.0), ((), 10.0))


def estimate_arrival_probabilities(counts: Array) -> Array:
    """Estimates P(later code | code, roll-out index, action) from `[S, J, A, S]` counts.

    Labels are drawn uniformly, so by Bayes' rule the inverse kinematics f is proportional to this,
    and has the same argmax. Normalising by each label's actual count reduces the variance. The best
    roll-out for a target rarely depends on the code or the action, so the estimate is shrunk
    towards effects pooled over those.
    """
    visit_counts = counts.sum(-1, keepdims=True)
    probabilities = jnp.full_like(counts, 1 / counts.shape[-1])
    for axes, pseudo_count in _EFFECTS:
        observed = counts.sum(axes, keepdims=True)
        expected = (visit_counts * probabilities).sum(axes, keepdims=True)
        probabilities *= (observed + pseudo_count) / (expected + pseudo_count)
    return probabilities


def compute_rollout_bonus(counts: Array, targeted: Array, standard_errors: float) -> Array:
    """A factor on arrival probabilities that favours the roll-out that already targets a code.

    Args:
        counts: `[S, J, A, S]`, as for `estimate_arrival_probabilities`.
        targeted: `[J, S]` the fraction of each later code's rows that each roll-out targets.
        standard_errors: The size of the bonus, which therefore vanishes as the counts grow.
    """
    arrival_counts = counts.sum((0, 2)).max(0)
    return 1 + standard_errors * targeted[:, None] * jax.lax.rsqrt(arrival_counts + 1)


def compute_surprisal(codes: Array, num_codes: int, offsets: Array | float = 0.0) -> Array:
    """`[S]` minus the log frequency of each of the `[n]` codes, or -inf if it does not occur.

    Args:
        offsets: `[n]` the surprisal of the target of each row's roll-out. Its mean is added.
    """
    counts = count_occurrences((num_codes,), codes)
    offset_sums = count_occurrences((num_codes,), codes, weights=offsets)
    divisors = jnp.maximum(counts, 1)
    return jnp.where(counts > 0, offset_sums / divisors - jnp.log(divisors / codes.size), -jnp.inf)


def assign_targets(surprisal: Array) -> Array:
    """`[S]` targets: each code that occurs, and at the unused indices the rarest codes again.

    A policy that targets a code with no state would waste its fraction of every later roll-in.
    """
    occurs = surprisal > -jnp.inf
    repeats = jnp.argsort(-surprisal)[(jnp.cumsum(~occurs) - 1) % jnp.maximum(occurs.sum(), 1)]
    return jnp.where(occurs, jnp.arange(len(surprisal)), repeats).astype(jnp.int32)


def average_by_group(values: Array, groups: Array, num_groups: int) -> Array:
    """`[num_groups, K]` the mean of the `[n, K]` values in each group, or 0 for an empty group."""
    members = jax.nn.one_hot(groups, num_groups, dtype=jnp.float32, axis=0)
    return members @ values / jnp.maximum(members.sum(1, keepdims=True), 1)
