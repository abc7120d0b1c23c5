# RLlib's PPO, configured as closely to impala-baseline.yaml as its settings allow.
rllib-ppo:
  extends: ppo.yaml
  run: PPO
  config:
    model:
      custom_model: impala_cnn_torch
    num_envs_per_env_runner: 64
    rollout_fragment_length: 256
    num_epochs: 3
    minibatch_size: 2048
    gamma: 0.999
    lambda: 0.95
    normalize_rewards: true
    clip_rewards: 10
    clip_param: 0.2
    vf_clip_param: 0.2
    vf_loss_coeff: 0.25           # RLlib does not halve the squared error.
    entropy_coeff: 0.01
    kl_coeff: 0
    lr: 5e-4
    adam_epsilon: 1e-5
    grad_clip: 0.5
