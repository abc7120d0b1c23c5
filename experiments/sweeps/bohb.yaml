# A hyperparameter search that stops poor trials early. `--method asha` or `random` also works.
search:
  run: BatchedPPO
  sweep:
    method: bohb
    games: [bigfish, starpilot]
    samples: 27
    stages: 9
  stop: {timesteps_total: 1_800_000}
  config:
    lr: {loguniform: [1e-4, 2e-3]}
    gamma: {choice: [0.99, 0.995, 0.999]}
    lambda: {uniform: [0.8, 0.98]}
    num_epochs: {randint: [1, 4]}
