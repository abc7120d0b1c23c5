"""Discover a submission's models, envs, algorithms and other plugins, and load them by name."""
