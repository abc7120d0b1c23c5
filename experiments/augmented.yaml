# PPO with data augmentation: it trains on augmented frames, and acts on the original frames.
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
