"""Runs on several CPU devices, and saves its outputs. `test_sharding.py` starts it."""

import sys
from pathlib import Path

import jax


def main(output_directory, devices, processes=1, process=0, port=None):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            processes,
            process,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    import jaxrl_bmdp as jb
    from jaxrl_bmdp.core import rollout
    from tests.core.test_sharding import KEY, learn, learn_walk, make_lock, make_seed_keys
    from tests.toys import Greedy, Walk

    with jb.split_episodes(jax.devices()):
        actions = jb.rollout(KEY, make_lock(), jb.Uniform(3), episodes=40).actions
    shard_sizes = set()

    class InspectedGreedy(Greedy):
        @jax.jit
        def step(self, state, env):
            def record_sharding(sharding):
                shard_sizes.add(sharding.shard_shape((self.samples,))[0])

            episodes = rollout.start_episodes(state.key, env, self.samples)
            reward = rollout.step_episodes(env, episodes, episodes.obs).reward
            jax.debug.inspect_array_sharding(reward, callback=record_sharding)
            return super().step(state, env)

    jb.run(InspectedGreedy(), KEY, Walk(noise=1.0), devices=jax.devices())
    checkpoint = output_directory / "checkpoint"
    outputs = {
        "shards": [len(shard.data) for shard in actions.addressable_shards],
        "shard_sizes": list(shard_sizes),
        "solution": learn(processes, devices=jax.devices(), checkpoint=checkpoint),
        "sweep": jb.sweep(learn_walk, make_seed_keys()),
        "resumed": learn(processes, devices=jax.devices(), checkpoint=checkpoint),
    }
    jb.save(output_directory / f"outputs-{process}", outputs)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
