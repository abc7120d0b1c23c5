# For the competition's 8M steps in two hours with no GPU. docs/results.md has its scores,
# and docs/recipes.md the reasons for its settings.
cpu:
  run: PrioritizedPPO
  stop:
    timesteps_total: 8_000_000
    time_total_s: 7200
  checkpoint_freq: 32             # Batches between checkpoints.
  rollout: {temperature: 0.3, repeat_penalty: 2}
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
        blocks: [0, 1, 1]
        centre_gain: 4
        average_pool: 1
        feature_norm: true

    rollout_fragment_length: 32   # A batch is 64 envs x 32 steps.
    num_epochs: 1
    sample_fraction: 0.5
    minibatch_size: 128
    gamma: 0.99
    lambda: 0.9
    vf_clip_param: null
    vf_loss_coeff: 2
    inverse_dynamics_coeff: 0.1
    outcome_prediction_coeff: 0.3

    optimizer: soap
    soap_lr_scale: 2
    soap_weight_decay: 0.1
    schedule_by: budget           # Times are fractions of the run, so a shorter run is a whole run.
    lr_schedule: [[0, 1e-3], [1, 2e-5]]
