"""Read user-written YAML and JSON with line numbers, and store versioned result files."""
