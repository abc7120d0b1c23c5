# The baseline with an LSTM.
recurrent:
  run: BatchedPPO
  stop: {timesteps_total: 8_000_000, time_total_s: 7200}
  config:
    env_config:
      env_name: coinrun
    model:
      custom_model_config:
        lstm_size: 256
        previous_action: true
      max_seq_len: 32
