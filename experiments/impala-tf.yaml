# The same as rllib-ppo.yaml, in TensorFlow. run.sh installs TensorFlow when it is first needed.
impala-tf:
  run: PPO
  stop:
    timesteps_total: 8_000_000
    time_total_s: 7200
  config:
    env_config:
      env_name: coinrun
    model:
      custom_model: impala_cnn_tf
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
