"""A submission's own evaluations: planning them, judging them, and reusing their runs."""
