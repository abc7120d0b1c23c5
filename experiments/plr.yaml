# Prioritized Level Replay on 200 levels, with tests on unseen levels. The judge refuses a level_sampler.
plr:
  run: BatchedPPO
  stop: {timesteps_total: 25_000_000}
  config:
    env_config:
      env_name: bigfish
      num_levels: 200
    level_sampler:
      plr: {temperature: 0.1, staleness_coeff: 0.1}
    evaluation_interval_steps: 1_000_000
