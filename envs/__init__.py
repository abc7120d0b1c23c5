"""Envs and wrappers, usable by name once registered. See docs/wrappers.md."""
