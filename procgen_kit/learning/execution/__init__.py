"""How a network is run: precision, micro-batches, the GPU path, CPU kernels and the self-check."""
