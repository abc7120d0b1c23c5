"""Envs and wrappers that YAML can name once they are registered. See docs/wrappers.md."""
