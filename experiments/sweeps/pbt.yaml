# Population-based training. The best trial's hyperparameter history is saved as schedules.
population:
  run: BatchedPPO
  sweep:
    method: pbt
    games: [bigfish, starpilot]
    samples: 8
    stages: 10
  stop: {timesteps_total: 4_000_000}
  config:
    lr: {loguniform: [5e-5, 2e-3]}
    entropy_coeff: {loguniform: [1e-3, 3e-2]}
