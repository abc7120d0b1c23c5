# DrAC: PPO on the original frames, plus a loss that keeps outputs the same on augmented frames.
drac:
  run: BatchedPPO
  stop: {timesteps_total: 8_000_000, time_total_s: 7200}
  config:
    env_config:
      env_name: coinrun
      num_levels: 200
    augmentation_mode: drac
    drac_coeff: 0.1
    augmentations:
      - shift: {pixels: 4}
      - colour_jitter
      - random_convolution: {share: 0.25}
