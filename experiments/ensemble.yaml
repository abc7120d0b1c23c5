# Two networks trained as one model. Rollouts use an ensemble of the three best checkpoints.
ensemble:
  extends: ppo.yaml
  rollout:
    checkpoint: best
    ensemble: 3
    temperature: 0.5
  config:
    model:
      custom_model: impala_ensemble
      custom_model_config:
        members:
          - {channels: [16, 32, 32]}
          - {channels: [16, 32, 32, 32], norm: group}
