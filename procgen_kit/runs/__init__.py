"""A run's folder: its record, metrics, checkpoints, progress and rollouts."""
