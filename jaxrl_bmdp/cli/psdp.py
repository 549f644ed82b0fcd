"""PSDP needs a cover, so its subcommand first learns or loads one."""

from typing import Unpack

import jax
import optax
from jax import Array

from jaxrl_bmdp.block.learner import LearnerOptions
from jaxrl_bmdp.block.musik_comp import musik_comp
from jaxrl_bmdp.block.psdp import psdp
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.results import PolicyResult
from jaxrl_bmdp.core.validation import check_size
from jaxrl_bmdp.io.serialization import load


def explore_then_psdp(
    key: Array,
    env: Environment,
    *,
    num_states: int,
    samples: int = 1500,
    cover_samples: int | None = None,
    cover: str | None = None,
    **options: Unpack[LearnerOptions],
) -> PolicyResult:
    """Finds a near-optimal policy by PSDP, on a cover from MusIK.comp or from a file.

    The episodes and the status are those of both stages together.

    Args:
        num_states: A bound on the number of latent states in one layer.
        samples: PSDP's episodes for each layer.
        cover_samples: MusIK.comp's episodes for each layer; by default the same.
        cover: A file saved by any learner with a cover, to use instead of MusIK.comp.
    """
    cover_key, key = jax.random.split(key)
    check_size("samples", samples)
    if cover is None:
        cover_options = options.copy()
        cover_options["callback"] = None
        if checkpoint := options.get("checkpoint"):
            cover_options["checkpoint"] = f"{checkpoint}.cover"
        cover_samples = samples if cover_samples is None else cover_samples
        check_size("cover_samples", cover_samples)
        cover_result = musik_comp(
            cover_key, env, num_states=num_states, samples=cover_samples, **cover_options
        )
    elif cover_samples is not None:
        raise ValueError("--cover-samples has no effect with --cover; omit one of them")
    elif not hasattr(cover_result := load(cover), "cover"):
        raise ValueError(f"{cover} contains no cover; save one with `jaxrl-bmdp musik --save`")
    result = psdp(key, env, cover_result.cover, num_states=num_states, samples=samples, **options)
    return result.replace(
        episodes=cover_result.episodes + result.episodes,
        status=optax.tree.where(cover_result.status.ok, result.status, cover_result.status),
    )
