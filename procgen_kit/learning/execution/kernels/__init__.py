"""Fast CPU kernels for small convolutional networks. docs/cpu-kernels.md explains the design."""
