"""Policies and callbacks, usable by name once registered. See docs/plugins.md."""
