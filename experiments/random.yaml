# An agent that acts at random: the floor for any other.
random:
  run: RandomPolicy
  stop: {timesteps_total: 65_536}
  config:
    env_config:
      env_name: coinrun
