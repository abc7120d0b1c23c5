# An ablation: two settings, on two games, three times each.
pooling:
  run: BatchedPPO
  sweep:
    games: [bigfish, starpilot]
    seeds: 3
    episodes: 200                 # Score each run by a rollout on all levels.
  stop: {timesteps_total: 1_000_000}
  config:
    model:
      custom_model_config:
        average_pool: {grid_search: [null, 2]}
