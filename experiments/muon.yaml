# The Muon optimiser for the trunk, an average-pooled last feature map, and many small updates.
muon:
  extends: ppo.yaml
  checkpoint_freq: 8
  config:
    model:
      custom_model_config:
        average_pool: 2
    optimizer: muon
    rollout_fragment_length: 32
    num_epochs: 2
    minibatch_size: 256
    gamma: 0.99
    lambda: 0.9
    vf_clip_param: null
