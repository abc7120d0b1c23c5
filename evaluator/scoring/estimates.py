"""A mean with its standard error."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from evaluator.rules.ranges import ScoreRange


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float | None
    """The standard error; None where one sample leaves it unknown."""

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        error = statistics.stdev(samples) / math.sqrt(len(samples)) if len(samples) > 1 else None
        return cls(statistics.fmean(samples), error)

    @classmethod
    def mean_of(cls, estimates: Sequence["Estimate"]) -> "Estimate":
        """The mean of independent estimates."""
        errors = [each.error for each in estimates if each.error is not None]
        error = math.hypot(*errors) / len(errors) if len(errors) == len(estimates) else None
        return cls(statistics.fmean(each.mean for each in estimates), error)

    def less(self, other: "Estimate") -> "Estimate":
        """The difference from an independent estimate."""
        error = (
            None
            if self.error is None or other.error is None
            else math.hypot(self.error, other.error)
        )
        return Estimate(self.mean - other.mean, error)

    def scored(self, score_range: ScoreRange) -> "Estimate":
        """This estimate of a return, as one of a score."""
        error = None if self.error is None else self.error / score_range.width
        return Estimate(score_range.score(self.mean), error)

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}}" + ("" if self.error is None else f" ± {self.error:{spec}}")
