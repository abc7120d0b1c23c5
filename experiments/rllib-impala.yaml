# RLlib's IMPALA. The settings are a starting point, and have not been tuned.
rllib-impala:
  extends: ppo.yaml
  run: IMPALA
  checkpoint_freq: 8
  config:
    num_envs_per_env_runner: 64
    rollout_fragment_length: 32
    minibatch_size: 512
    normalize_rewards: true
