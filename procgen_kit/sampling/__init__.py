"""Envs and their wrappers, the sampler, and playing whole episodes."""
