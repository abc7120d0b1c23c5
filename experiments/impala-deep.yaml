# A five-stage IMPALA network with Fixup initialisation, on two stacked frames four steps apart.
impala-deep:
  run: BatchedPPO
  stop: {timesteps_total: 8_000_000, time_total_s: 7200}
  config:
    env_config:
      env_name: coinrun
    wrappers:
      - frame_stack: {frames: 2, skip: 4}
    model:
      custom_model_config:
        channels: [32, 64, 64, 64, 64]
        fixup: true
