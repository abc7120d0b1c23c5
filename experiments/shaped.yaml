# Many kinds of reward shaping at once, as examples to pick from. Reported returns are unshaped.
shaped:
  extends: ppo.yaml
  config:
    wrappers:                     # Each wrapper receives the rewards of the wrapper above it.
      - scale_rewards: {span: 10}
      - death_penalty: {penalty: 0.5}
      - time_bonus: {bonus: 0.001}
      - unchanged_penalty: {penalty: 0.01}
      - curiosity: {bonus: 0.01}
    reward_transforms:
      - blame_last_steps: {steps: 8, penalty: 0.5}
    normalize_rewards: false      # Normalisation would undo scale_rewards.
