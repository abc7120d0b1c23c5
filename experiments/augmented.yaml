# PPO learns from changed frames, and acts on the real ones.
augmented:
  run: BatchedPPO
  stop: {timesteps_total: 8_000_000, time_total_s: 7200}
  config:
    env_config:
      env_name: coinrun
      num_levels: 200
    augmentations:
      - scale: {most: 0.1}
      - cutout: {most: 16}
