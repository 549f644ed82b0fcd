"""Dirichlet-multinomial evidence: the likelihood of counts, with the table integrated out.

It penalises every code that a decoder uses, so decoders can be compared on the data from which
their tables were estimated.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.scatter import scatter_add

LOG_BAYES_FACTOR_THRESHOLD = 8.0
"""By Markov's inequality, data from the null hypothesis exceed it with probability below 1/2980."""

EPSILON = 1e-12
"""Keeps logarithms and quotients finite where a probability is zero."""

_CONCENTRATIONS = np.array([0.1, 1.0, 10.0], np.float32)


def count_occurrences(
    shape: tuple[int, ...], *indices: Array, weights: Array | float = 1.0
) -> Array:
    """A float32 table of `shape`: how many (weighted) rows have each combination of `indices`."""
    return scatter_add(jnp.zeros(shape, jnp.float32), indices, weights)


def compute_log_evidence(counts: Array, prior: ArrayLike = 0.5) -> Array:
    """The log probability of the sequences counted along the last axis, under Dirichlet(`prior`).

    >>> float(jnp.exp(compute_log_evidence(jnp.array([1.0, 1.0]), 1.0)).round(4))  # 1/2 * 1/3
    0.166...
    """
    prior = jnp.broadcast_to(jnp.asarray(prior, jnp.float32), counts.shape)
    # One call of gammaln computes all four terms, because each call is expensive to compile.
    both = jnp.stack([counts + prior, prior])
    after, before = gammaln(jnp.concatenate([both, both.sum(-1, keepdims=True)], axis=-1))
    return ((after - before) * np.r_[np.ones(counts.shape[-1], "f4"), np.float32(-1)]).sum(-1)


def compute_log_bayes_factor(counts: Array, null_probabilities: Array) -> Array:
    """The log Bayes factor against all rows of `[..., outcomes]` following `null_probabilities`.

    Under the alternative, each row either follows the null or has its own distribution, drawn from
    a mixture of Dirichlet priors. An uninformative row therefore costs at most log 2.
    """
    null = jnp.maximum(null_probabilities, EPSILON)
    priors = _CONCENTRATIONS[:, None] * null / null.max()
    repeated = jnp.repeat(counts[..., None, :], len(priors), axis=-2)
    null_likelihood = (counts * jnp.log(null)).sum(-1, keepdims=True)
    log_ratios = compute_log_evidence(repeated, priors) - null_likelihood
    log_ratio = jax.nn.logsumexp(log_ratios, axis=-1) - float(np.log(len(priors)))
    return (jnp.logaddexp(log_ratio, 0) - float(np.log(2))).sum()
