"""Checks calls under a caller's mesh, on two CPU devices. `test_sharding.py` runs it."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    import jaxrl_bmdp as jb
    from tests.toys import Greedy, Walk

    env, devices = Walk(noise=1.0), jax.devices()
    keys = jax.random.split(jax.random.key(0))
    committed_keys = jax.device_put(keys, devices[1])
    auto_mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
    explicit_mesh = jax.make_mesh((2,), ("x",))
    sharded_keys = jax.device_put(keys, NamedSharding(explicit_mesh, P("x")))

    def compute_value(key, **options):
        result = jb.run(Greedy(), key, env, **options)
        return result.means.sum() + jb.evaluate(key, env, result.policy, episodes=4).mean_return

    def split_inside(key):
        with jb.split_episodes(devices):
            return compute_value(key)

    def map_shards(function):
        return jax.jit(jax.shard_map(function, mesh=auto_mesh, in_specs=P("x"), out_specs=P("x")))

    compute_values = jax.vmap(compute_value)
    expected = np.asarray(compute_values(keys))
    actual = {
        "shard_map": map_shards(compute_values)(keys),
        "shard_map of jit": map_shards(jax.vmap(jax.jit(compute_value)))(keys),
        "explicit keys": compute_values(sharded_keys),
        "sweep of committed keys": jb.sweep(compute_value, committed_keys),
        "sweep of sharded keys": jb.sweep(compute_value, sharded_keys),
        "split inside jit": jax.jit(jax.vmap(split_inside))(keys),
        "split of committed keys": [split_inside(key) for key in list(committed_keys)],
    }
    jb.run(Greedy(), committed_keys[0], jax.device_put(env, devices[0]), devices=devices)
    key_list = list(keys)
    with jax.set_mesh(explicit_mesh):
        actual["explicit mesh"] = compute_values(sharded_keys)
        actual["plain call in explicit mesh"] = [compute_value(key) for key in key_list]
        actual["sweep in explicit mesh"] = jb.sweep(compute_value, keys)
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected, rtol=1e-5, err_msg=name)

    @jax.jit
    def sample_actions(key):
        with jb.split_episodes(devices):
            return jb.rollout(key, env, jb.Uniform(3), episodes=8).actions

    assert [len(shard.data) for shard in sample_actions(keys[0]).addressable_shards] == [4, 4]


if __name__ == "__main__":
    main()
