# PPO with every default, under the competition's limits. Most other experiments extend this one.
ppo:
  run: BatchedPPO
  stop: {timesteps_total: 8_000_000, time_total_s: 7200}
  config:
    env_config:
      env_name: coinrun
