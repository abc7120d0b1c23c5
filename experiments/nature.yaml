# The Nature DQN network with Atari-style preprocessing: action repeat, greyscale, frame stack.
nature:
  extends: ppo.yaml
  config:
    wrappers:
      - action_repeat: {times: 2}
      - log_rewards
      - grey_scale
      - frame_stack: {frames: 4}
    model:
      custom_model: nature_cnn
    normalize_rewards: false
