"""Envs and wrappers, the sampler that collects training batches, and playing whole episodes."""
