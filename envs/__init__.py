"""Envs and wrappers. A file here that calls `register_env` is usable by name from YAML."""
