"""Version-1 conversions for the core types, the environments and the analyses."""

from jaxrl_bmdp.io.migrations.tables import ClassTable

CLASSES: ClassTable = {
    "CoverQuality(alpha, best, reached, standard_error)": "analysis.cover_quality",
    "OpenLoop(actions)": "core.open_loop",
    "RollIn(cover, layer)": "core.roll_in",
    "Switch(at, first, second)": "core.switch",
    "Uniform(num_actions)": "core.uniform",
    "CoverResult(cover, episodes, status)": "core.cover_result",
    "PolicyResult(episodes, policy, status)": "core.policy_result",
    "Result(episodes, status)": "core.result",
    "State(episodes, key, status, step)": "core.state",
    "Episodes(key, layer, obs, reward, state, total)": "core.episodes",
    "Evaluation(mean_return, standard_error)": "core.evaluation",
    "Trajectories(actions, observations, rewards)": "core.trajectories",
    "Status(code, layer)": "core.status",
    "LatentModel(rewards, start, transitions)": "core.latent_model",
    "Training(batch_size, optimizer, restarts, steps)": "core.training",
    "FromGymnasium(simulators)": "envs.from_gymnasium",
    "Hadamard(distractors, horizon, noise, nonlinear, num_states)": "envs.hadamard",
    "Memoryless(draw)": "envs.memoryless",
    "Tabular()": "envs.tabular",
    "BlockMDP(emission, model, reward_chance)": "envs.block_mdp",
    "Position(latent, layer, memory)": "envs.position",
    "SimplexLock(lock)": "envs.simplex_lock",
    "Pixels(background, cells, distractors)": "envs.pixels",
    "FromGymnax(env, horizon, num_actions, params)": "envs.from_gymnax",
}
