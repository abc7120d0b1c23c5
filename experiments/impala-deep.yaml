# A five-stage IMPALA network with Fixup initialisation, on two stacked frames four steps apart.
impala-deep:
  extends: ppo.yaml
  config:
    wrappers:
      - frame_stack: {frames: 2, skip: 4}
    model:
      custom_model_config:
        channels: [32, 64, 64, 64, 64]
        fixup: true
