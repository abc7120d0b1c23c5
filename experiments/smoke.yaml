# A smoke test: checks in seconds that training and rollout work. Too short to learn anything.
smoke:
  run: BatchedPPO
  stop:
    timesteps_total: 1024
  config:
    env_config:
      env_name: starpilot
    num_envs_per_env_runner: 16
    rollout_fragment_length: 32
    num_epochs: 1
    minibatch_size: 256
