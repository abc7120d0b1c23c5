# A wide five-stage IMPALA network. Batch norm and dropout reduce overfitting to the 200 levels.
impala-wide:
  extends: ppo.yaml
  config:
    env_config:
      num_levels: 200
    wrappers:
      - frame_difference
    model:
      custom_model_config:
        channels: [32, 64, 128, 128, 128]
        norm: batch
        dropout: 0.1
    minibatch_size: 1024          # Batch norm prevents splitting a minibatch into micro-batches.
    vf_clip_param: null           # Batch norm and dropout alone change values by more than 0.2.
