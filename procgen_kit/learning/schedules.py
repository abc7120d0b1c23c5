"""Settings that change as a run goes on."""

from collections.abc import Sequence

import numpy as np


def scheduled(constant: float, points: Sequence[tuple[float, float]] | None, now: float) -> float:
    """The line through `points` at `now`, level beyond its ends; `constant` if there are none."""
    if points is None:
        return constant
    times, values = zip(*points, strict=True)
    return float(np.interp(now, times, values))
