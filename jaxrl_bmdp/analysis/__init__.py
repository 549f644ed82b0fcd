"""Exact values and quality measures for known latent models. Learners never use them."""

from jaxrl_bmdp.analysis.exact import best_reach, optimal_value, reachable_set, truncated_reach
from jaxrl_bmdp.analysis.sampled import CoverQuality, confusion, cover_quality, decoder_accuracy

__all__ = [
    "CoverQuality",
    "best_reach",
    "confusion",
    "cover_quality",
    "decoder_accuracy",
    "optimal_value",
    "reachable_set",
    "truncated_reach",
]
