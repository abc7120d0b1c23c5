"""Networks. YAML can name any model that a file here registers with `register_custom_model`."""
