"""Launch and supervise a run, roll out a checkpoint, and profile an experiment."""
