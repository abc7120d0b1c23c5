# Five wide stages, with batch norm and dropout against overfitting to few levels.
impala-wide:
  run: BatchedPPO
  stop: {timesteps_total: 8_000_000, time_total_s: 7200}
  config:
    env_config:
      env_name: coinrun
      num_levels: 200
    wrappers:
      - frame_difference
    model:
      custom_model_config:
        channels: [32, 64, 128, 128, 128]
        norm: batch
        dropout: 0.1
    minibatch_size: 1024          # With batch norm, a minibatch goes through the network whole.
    vf_clip_param: null           # Norm and dropout alone move a value further than 0.2.
