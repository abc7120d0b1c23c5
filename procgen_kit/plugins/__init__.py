"""Find a submission's models, envs, algorithms and callbacks, and load them by name."""
