# PPO with data augmentation: it trains on augmented frames, and acts on the original frames.
augmented:
  extends: ppo.yaml
  config:
    env_config:
      num_levels: 200
    augmentations:
      - scale: {most: 0.1}
      - cutout: {most: 16}
