"""Find a submission's models, envs, algorithms and smaller plugins, and load them by name."""
