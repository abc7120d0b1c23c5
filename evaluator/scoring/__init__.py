"""Statistics of returns and normalised scores."""
