"""What an experiment was found to cost on this host."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    """From a short run of the real command."""

    steps_per_second: float
    start_up_seconds: float
    peak_memory: int
    peak_gpu_memory: int | None


@dataclass(frozen=True)
class Counted:
    """Each is for one engine step."""

    training_flops: float
    acting_flops: float
    decisions: float
    """Below 1 where a wrapper repeats actions."""
    acting_seconds: float
    env_seconds: float
    """In the engine and the wrappers."""
