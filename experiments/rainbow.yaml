# RLlib's DQN with all of Rainbow's options. The settings have not been tuned.
rainbow:
  extends: ppo.yaml
  run: DQN
  checkpoint_freq: 4
  config:
    minibatch_size: 256
    training_intensity: 4
    learning_starts: 20_000
    target_network_update_freq: 32_000
    lr: 2.5e-4
    adam_epsilon: 1.5e-4
    replay_capacity: 400_000
    prioritized_replay_alpha: 0.5
    prioritized_replay_beta_schedule: [[0, 0.4], [8e6, 1]]
    n_step: 3
    num_atoms: 51
    v_min: -10
    v_max: 10
    normalize_rewards: true       # Keeps every game's Q-values between v_min and v_max.
    noisy: true                   # Explore with noisy layers instead of epsilon-greedy.
    initial_epsilon: 0
    final_epsilon: 0
