# Tuned to learn the most in one hour on a laptop. docs/recipes.md explains each choice.
quick:
  run: BatchedPPO
  stop:
    timesteps_total: 8_000_000
    time_total_s: 3600            # The competition's rules allow 7200 seconds.
  checkpoint_freq: 8              # Batches between checkpoints.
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
        channels: [16, 32, 64]
        blocks: 1
        centre_gain: 4
        average_pool: 1
        feature_norm: true

    rollout_fragment_length: 32   # A batch is 64 envs x 32 steps.
    num_epochs: 2
    minibatch_size: 256
    gamma: 0.99
    lambda: 0.9
    vf_clip_param: null
    inverse_dynamics_coeff: 0.1

    optimizer: muon
    lr_schedule: [[0, 1e-3], [5e5, 5e-4], [8e6, 1e-4]]
