# DrAC: PPO on the original frames, plus a loss that keeps outputs the same on augmented frames.
drac:
  extends: augmented.yaml
  config:
    augmentation_mode: drac
    drac_coeff: 0.1
    augmentations:
      - shift: {pixels: 4}
      - colour_jitter
      - random_convolution: {share: 0.25}
