"""Static HTML pages of an evaluation: curves, returns, videos, resources and logs."""
