"""A run's specification, folder, limits, metrics, checkpoints and rollouts."""
