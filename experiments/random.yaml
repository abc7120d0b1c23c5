# An agent that acts at random: a lower bound to compare other agents with.
random:
  run: RandomPolicy
  stop: {timesteps_total: 65_536}
  config:
    env_config:
      env_name: coinrun
