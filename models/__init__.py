"""Networks. A file here that calls `register_custom_model` is usable by name from YAML."""
