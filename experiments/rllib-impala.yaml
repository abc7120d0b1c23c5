# RLlib's IMPALA. The settings are a starting point, and have not been tuned.
rllib-impala:
  run: IMPALA
  stop: {timesteps_total: 8_000_000, time_total_s: 7200}
  checkpoint_freq: 8
  config:
    env_config:
      env_name: coinrun
    num_envs_per_env_runner: 64
    rollout_fragment_length: 32
    minibatch_size: 512
    normalize_rewards: true
