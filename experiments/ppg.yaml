# Phasic Policy Gradient, based on the entry that won the 2020 sample-efficiency track.
ppg:
  extends: ppo.yaml
  run: BatchedPPG
  config:
    wrappers:
      - reduce_actions
      - unchanged_penalty
      - frame_stack: {frames: 2}
    model:
      custom_model_config:
        channels: [32, 48, 64]
        previous_action: true
    num_envs_per_env_runner: 256
    rollout_fragment_length: 64
    gamma: 0.995
    aux_interval: 32              # The replay buffer holds 524,288 steps, in at most 6.3 GiB.
    aux_epochs: 2
    aux_augmentations:
      - shift: {pixels: 4}
