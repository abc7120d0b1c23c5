"""The instance's limits: CPUs, memory, GPU, isolation, and the end of every process."""
