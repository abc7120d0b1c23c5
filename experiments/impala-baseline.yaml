# PPO with the hyperparameters of openai/train-procgen. docs/experiments.md describes every key.
impala-baseline:
  run: BatchedPPO
  env: procgen_env_wrapper
  stop:                           # The competition's limits.
    timesteps_total: 8_000_000
    time_total_s: 7200
  checkpoint_freq: 1              # Batches between checkpoints.
  keep_checkpoints_num: 5
  config:
    env_config:
      env_name: coinrun
      distribution_mode: easy
      num_levels: 0               # 0 means all levels. The generalization track uses 200.
      start_level: 0
    model:
      custom_model: impala_cnn_torch
      custom_model_config:
        channels: [16, 32, 32]
        hidden_size: 256
        zero_value_head: false    # As published. A random value head can teach an agent to die.

    num_envs_per_env_runner: 64   # A batch is 64 envs x 256 steps.
    rollout_fragment_length: 256
    num_epochs: 3
    minibatch_size: 2048
    shuffle_batch_per_epoch: true

    gamma: 0.999
    lambda: 0.95
    standardize_advantages: true
    normalize_rewards: true
    reward_norm_gamma: 0.99
    clip_rewards: 10

    clip_param: 0.2
    vf_clip_param: 0.2
    vf_loss_coeff: 0.5
    entropy_coeff: 0.01
    kl_coeff: 0

    lr: 5e-4
    adam_epsilon: 1e-5
    grad_clip: 0.5
