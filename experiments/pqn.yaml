# Q-learning with no replay buffer or target network, on the network of cpu.yaml.
pqn:
  extends: ppo.yaml
  run: PQN
  checkpoint_freq: 32
  config:
    env_config:
      env_name: starpilot
    wrappers:
      - reduce_actions
      - frame_difference
    model:
      custom_model_config:
        channels: [16, 32, 64]
        blocks: [0, 1, 1]
        centre_gain: 4
        average_pool: 1
        feature_norm: true        # PQN relies on layer norm.
    num_epochs: 1
    minibatch_size: 128
    lambda: 0.8
    normalize_rewards: true
    optimizer: soap
    soap_weight_decay: 0.1
    schedule_by: budget
    lr_schedule: [[0, 5e-4], [1, 2e-5]]
    exploration_epsilon_schedule: [[0, 1], [0.1, 0.02]]
