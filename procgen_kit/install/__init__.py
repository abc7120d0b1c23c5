"""Make the virtual environment. Runs before it exists, so on the standard library alone."""
