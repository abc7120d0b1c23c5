"""Schedules: hyperparameters that change during a run."""

from collections.abc import Sequence

import numpy as np


def scheduled(constant: float, points: Sequence[tuple[float, float]] | None, now: float) -> float:
    """Interpolate `points` linearly at `now`, flat past the ends. If None, return `constant`."""
    if points is None:
        return constant
    times, values = zip(*points, strict=True)
    return float(np.interp(now, times, values))
