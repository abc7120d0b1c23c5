# Ways to generalise from 200 levels, as examples to pick from. The settings have not been tuned.
regularised:
  extends: augmented.yaml
  config:
    wrappers: [frame_difference]
    augmentations:
      - mirror                    # It swaps the actions that move left and right too.
      - shift: {pixels: 4}
    augmentation_mode: value      # The policy loss sees only the original frames.
    auxiliary_losses:
      - inverse_dynamics: {coeff: 0.1}
      - outcome_prediction: {coeff: 0.3}
    weight_average_decay: 0.9     # Rollouts play a moving average of the weights.
