# The Nature DQN network with Atari-style preprocessing: action repeat, greyscale, frame stack.
nature:
  run: BatchedPPO
  stop: {timesteps_total: 8_000_000, time_total_s: 7200}
  config:
    env_config:
      env_name: coinrun
    wrappers:
      - action_repeat: {times: 2}
      - log_rewards
      - grey_scale
      - frame_stack: {frames: 4}
    model:
      custom_model: nature_cnn
    normalize_rewards: false
