import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_bmdp as jb
from jaxrl_bmdp._utils.extras import import_extra
from jaxrl_bmdp.core import validation
from tests.toys import Walk

KEY = jax.random.key(0)


def make_plain_env(**changes):
    members = {
        "horizon": 2,
        "num_actions": 2,
        "reset": lambda key: (jnp.zeros(3), jnp.int32(0)),
        "step": lambda key, state, action: (jnp.zeros(3), state, jnp.float32(1)),
    }
    return types.SimpleNamespace(**(members | changes))


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (0, ValueError, "samples must be at least 1, but is 0"),
        (2.0, TypeError, "samples must be an int"),
        (True, TypeError, "samples must be an int"),
        (None, TypeError, "samples must be an int"),
        (np.array([3, 4]), TypeError, "samples must be an int"),
        (np.array(2.5), TypeError, "samples must be an int"),
    ],
)
def test_bad_sizes_are_named(value, error, message):
    with pytest.raises(error, match=message):
        validation.check_size("samples", value)


def test_sizes_become_python_ints_and_cannot_be_traced():
    assert type(validation.check_size("samples", np.int64(3))) is int
    with pytest.raises(TypeError, match="samples is traced"):
        jax.jit(lambda size: validation.check_size("samples", size))(3)


@pytest.mark.parametrize("index", [-1, 3, np.array([0, 3])])
def test_indices_that_jax_would_clamp_are_refused(index):
    with pytest.raises(ValueError, match="layer must be from 0 to 2"):
        validation.check_index("layer", index, 3)


def test_bad_keys_are_named():
    with pytest.raises(TypeError, match=r"not int; use jax\.random\.key"):
        validation.check_key(0)
    with pytest.raises(ValueError, match=r"use jax\.vmap"):
        validation.check_key(jax.random.split(KEY))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"horizon": 0}, "env.horizon must be at least 1"),
        ({"num_actions": 2.0}, "env.num_actions must be an int"),
        ({"reset": lambda key: jnp.zeros(3)}, r"env.reset must return the tuple \(obs, state\)"),
        ({"step": lambda *_: (1, 2, 3, 4, 5)}, r"env.step must return the tuple"),
        ({"reset": lambda key: ({"x": jnp.zeros(3)}, 0)}, "one array as obs"),
        ({"reset": lambda key: (jnp.zeros(4), jnp.int32(0))}, "shape or dtype of obs"),
        ({"step": lambda *_: (jnp.zeros(3), jnp.float32(0), 0.0)}, "shape or dtype of state"),
        ({"step": lambda *_: (jnp.zeros(3), jnp.int32(0), jnp.zeros(1))}, "scalar reward"),
    ],
)
def test_environments_that_break_the_protocol_are_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        validation.check_env(make_plain_env(**changes))


def test_missing_members_are_named():
    env = make_plain_env()
    del env.step
    with pytest.raises(TypeError, match="lacks `step`"):
        validation.check_env(env)
    with pytest.raises(TypeError, match=r"policy .* lacks `init`"):
        jb.evaluate(KEY, Walk(), lambda obs: 0)


def test_policies_and_covers_of_another_horizon_are_refused():
    with pytest.raises(ValueError, match="policy was made for horizon 3"):
        jb.evaluate(KEY, Walk(), jb.OpenLoop(np.zeros(3, int)))
    cover = types.SimpleNamespace(policy=None, horizon=5, num_states=2)
    with pytest.raises(ValueError, match=r"cover has horizon 5, but env\.horizon is 4"):
        validation.check_cover(cover, Walk())


def test_a_changed_plain_object_is_recompiled():
    env = make_plain_env()
    assert jb.evaluate(KEY, env, jb.Uniform(2), episodes=1).mean_return == 2
    env.horizon = 3
    assert jb.evaluate(KEY, env, jb.Uniform(2), episodes=1).mean_return == 3


def test_a_missing_extra_is_named():
    with pytest.raises(ImportError, match=r"needs absent_package.*jaxrl-bmdp\[plot\]"):
        import_extra("absent_package.part", "plot")
