# Two networks trained as one model. Rollouts use an ensemble of the three best checkpoints.
ensemble:
  run: BatchedPPO
  stop: {timesteps_total: 8_000_000, time_total_s: 7200}
  rollout:
    checkpoint: best
    ensemble: 3
    temperature: 0.5
  config:
    env_config:
      env_name: coinrun
    model:
      custom_model: impala_ensemble
      custom_model_config:
        members:
          - {channels: [16, 32, 32]}
          - {channels: [16, 32, 32, 32], norm: group}
