"""Policies and callbacks, usable by name once registered. See docs/policies.md."""
