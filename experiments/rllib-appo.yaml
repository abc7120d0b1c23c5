# RLlib's APPO. The settings are a starting point, and have not been tuned.
rllib-appo:
  extends: rllib-impala.yaml
  run: APPO
  config:
    num_epochs: 2
    clip_param: 0.2
