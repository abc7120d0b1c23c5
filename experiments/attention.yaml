# cpu.yaml with attention pooling and a horizon that grows. docs/results.md has its scores,
# and docs/recipes.md the reasons for its settings.
attention:
  extends: cpu.yaml
  rollout: {temperature: 0.5}
  config:
    wrappers:
      - reduce_actions
      - frame_difference
      - log_rewards
    model:
      custom_model_config: {attention_heads: 6}
    gamma_schedule: [[0.25, 0.99], [0.6, 0.997]]
