# The baseline with an LSTM.
recurrent:
  extends: ppo.yaml
  config:
    model:
      custom_model_config:
        lstm_size: 256
        previous_action: true
      max_seq_len: 32
