"""RLlib's own algorithms, on the kit's games and within its limits.

The policies, their losses, the replay and the order of an update are RLlib's. The sampling, the
schedules' clock and the checkpoints are the kit's.
"""
