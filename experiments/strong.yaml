# Sized for the full 8M steps on the T4 GPU instance. docs/recipes.md explains each choice.
strong:
  run: BatchedPPO
  stop:                           # The competition's limits.
    timesteps_total: 8_000_000
    time_total_s: 7200
  checkpoint_freq: 32             # Batches between checkpoints.
  rollout: {temperature: 0.5}
  config:
    env_config:
      env_name: starpilot
    wrappers:
      - reduce_actions
      - frame_difference
    model:
      custom_model: impala_cnn_torch
      custom_model_config:
        channels: [16, 32, 64, 128]
        blocks: 1
        centre_gain: 4
        average_pool: 1
        feature_norm: true

    num_envs_per_env_runner: 128  # A batch is 128 envs x 32 steps.
    rollout_fragment_length: 32
    num_epochs: 2
    minibatch_size: 512
    gamma: 0.99
    lambda: 0.9
    vf_clip_param: null
    inverse_dynamics_coeff: 0.1

    optimizer: muon
    lr_schedule: [[0, 1e-3], [5e5, 5e-4], [8e6, 5e-5]]
