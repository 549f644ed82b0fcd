"""Environments of one shape, so that each learner compiles once for all of them."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_bmdp as jb

KEYS = jax.random.split(jax.random.key(0), 4)
SIZES = {"num_states": 3, "samples": 600}


def make_lock(**options):
    return jb.envs.comb_lock(KEYS[0], horizon=5, num_actions=3, **options)


def make_diamonds():
    return jb.envs.diamonds(KEYS[0], count=2)


def make_pure_noise():
    return make_lock(noise=1e4)


def replace_transitions(env, layers, transitions):
    """`env`, with `[S, S]` `transitions` in `layers` for every action."""
    changed = env.model.transitions.at[np.array(layers)].set(jnp.float32(transitions)[:, None])
    return env.replace(model=env.model.replace(transitions=changed))


def measure_alpha(env, result):
    return np.asarray(jb.analysis.cover_quality(KEYS[2], env, result.cover).alpha)


def measure_return(env, result):
    return float(jb.evaluate(KEYS[2], env, result.policy).mean_return)
