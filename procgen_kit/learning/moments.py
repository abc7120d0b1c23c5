"""The mean and variance of a stream."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Moments:
    """It starts as a unit variance of almost no weight, so that nothing is divided by zero."""

    mean: float = 0.0
    variance: float = 1.0
    count: float = 1e-4

    def including(self, samples: NDArray[np.float64]) -> "Moments":
        """Pooled with `samples`, by the parallel formula of Chan et al. (1979)."""
        count = self.count + len(samples)
        share = len(samples) / count
        gap = float(samples.mean()) - self.mean
        within = (1 - share) * self.variance + share * float(samples.var())
        return Moments(self.mean + share * gap, within + share * (1 - share) * gap**2, count)
