"""Running a network fast: precision, micro-batches, GPU support, CPU kernels and a self-check."""
