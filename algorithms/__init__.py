"""Algorithms and callbacks that YAML can name once they are registered. See docs/policies.md."""
