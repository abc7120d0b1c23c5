"""A mean with its standard error."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from evaluator.rules.ranges import ScoreRange


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float | None  # The standard error, or None if there was only one sample.

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        error = statistics.stdev(samples) / math.sqrt(len(samples)) if len(samples) > 1 else None
        return cls(statistics.fmean(samples), error)

    @classmethod
    def mean_of(cls, estimates: Sequence["Estimate"]) -> "Estimate":
        """Return the mean of independent estimates."""
        errors = [each.error for each in estimates if each.error is not None]
        error = math.hypot(*errors) / len(errors) if len(errors) == len(estimates) else None
        return cls(statistics.fmean(each.mean for each in estimates), error)

    def minus(self, other: "Estimate") -> "Estimate":
        """Return this estimate minus an independent estimate."""
        if self.error is None or other.error is None:
            return Estimate(self.mean - other.mean, None)
        return Estimate(self.mean - other.mean, math.hypot(self.error, other.error))

    def scored(self, score_range: ScoreRange) -> "Estimate":
        """Convert this estimate of a raw return to an estimate of the normalised score."""
        error = None if self.error is None else self.error / score_range.width
        return Estimate(score_range.score(self.mean), error)

    def as_return(self, score_range: ScoreRange) -> "Estimate":
        """Convert this estimate of a normalised score to an estimate of the raw return."""
        error = None if self.error is None else self.error * score_range.width
        return Estimate(score_range.return_blind + self.mean * score_range.width, error)

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}}" + ("" if self.error is None else f" ± {self.error:{spec}}")
