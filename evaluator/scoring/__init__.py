"""From returns to scores."""
