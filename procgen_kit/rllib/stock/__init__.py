"""Adapters that run RLlib's built-in ("stock") algorithms on the kit's envs, within its limits.

RLlib provides the policies, losses, replay buffers and update logic. The kit provides sampling,
schedules and checkpoints.
"""
