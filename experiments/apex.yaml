# A substitute for Ape-X: RLlib's DQN with env runners, on the 2020 kit's stacked env. Not tuned.
apex:
  extends: ppo.yaml
  run: APEX
  env: stacked_procgen_env
  config:
    replay_capacity: 100_000
    target_network_update_freq: 50_000
    lr: 1e-4
