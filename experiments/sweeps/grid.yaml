# An ablation: two values of average_pool, on two games, with three seeds each.
pooling:
  run: BatchedPPO
  sweep:
    games: [bigfish, starpilot]
    seeds: 3
    episodes: 200                 # Score each trial with a 200-episode rollout on all levels.
  stop: {timesteps_total: 1_000_000}
  config:
    model:
      custom_model_config:
        average_pool: {grid_search: [null, 2]}
