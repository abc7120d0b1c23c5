# A substitute for Ape-X: RLlib's DQN with env runners, on the 2020 kit's stacked env. Not tuned.
apex:
  run: APEX
  stop: {timesteps_total: 8_000_000, time_total_s: 7200}
  env: stacked_procgen_env
  config:
    env_config:
      env_name: coinrun
    replay_capacity: 100_000
    target_network_update_freq: 50_000
    lr: 1e-4
