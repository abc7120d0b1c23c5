"""Every statistic of scores that the kit shows. docs/statistics.md gives the methods and evidence.

The unit of evidence is a training run. The games are fixed, so an interval answers the question:
what would the mean over these games be, with unlimited seeds?
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evaluator.rules.ranges import ScoreRange

RunScores = Mapping[str, Sequence[float]]
"""For each game, the score of each training run."""

ERROR_RATE = 0.05
EPISODE_ERROR = (
    "± is the standard error over episodes. It describes that one trained agent, and not how much "
    "training again would change the score."
)
NO_INTERVAL = "A 95% interval needs two or more seeds on every game, whose scores vary."

# A variance that is estimated from heavy-tailed scores has fewer degrees of freedom, by a factor of
# 2 / (2 + excess kurtosis). Without this allowance for an excess kurtosis of 1, simulated intervals
# miss up to 8.6% of the time, when scores are skewed or one game is far noisier than the rest.
_HEAVY_TAIL_FACTOR = 2 / 3
_NO_VARIATION = 1e-9


class Interval(NamedTuple):
    """An estimate and its confidence interval. The bounds are None if the runs support none."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def verdict(self) -> Literal["better", "worse", "undecided"]:
        """What an interval of a difference, new minus old, says about the new agent."""
        if self.low is None or self.high is None or self.low <= 0 <= self.high:
            return "undecided"
        return "better" if self.low > 0 else "worse"

    def as_stored(self) -> dict[str, float]:
        """In an evaluation's and a grader's JSON, bounds that equal the value mean no interval."""
        return {key: self.value if each is None else each for key, each in self._asdict().items()}

    def __format__(self, spec: str) -> str:
        if self.low is None:
            return f"{self.value:{spec}}"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def mean_score(scores: RunScores, weights: Mapping[str, float] | None = None) -> Interval:
    """Return the mean over games of each game's mean over runs, with its 95% interval."""
    shares = _shares(scores, weights)
    return _welch_interval([(shares[game], scores[game]) for game in scores], ERROR_RATE)


def score_difference(
    old: RunScores,
    new: RunScores,
    error_rate: float = ERROR_RATE,
    weights: Mapping[str, float] | None = None,
) -> Interval:
    """Return the mean score of `new` minus that of `old`, which must have the same games.

    If a game has only one run, the variation between runs cannot be measured on it. The games'
    differences are then the sample. They vary by that noise and also by how unevenly the change
    helps, so the interval is wider than it need be, but not narrower.
    """
    shares = _shares(old, weights)
    if all(len(runs) > 1 for side in (old, new) for runs in side.values()):
        samples = [(shares[game], new[game]) for game in old]
        samples += [(-shares[game], old[game]) for game in old]
    else:
        gains = [len(old) * shares[game] * (fmean(new[game]) - fmean(old[game])) for game in old]
        samples = [(1.0, gains)]
    return _welch_interval(samples, error_rate)


def error_rate_per_round(rounds: int) -> float:
    """Return the error rate at which to test after each of `rounds`, for 5% in all.

    This approximates Pocock's (1977) boundary: 0.030 for two rounds, 0.022 for three.
    """
    return ERROR_RATE / rounds**0.75


def interquartile_mean(scores: RunScores) -> float:
    """Return the mean of the middle half of all runs' scores (Agarwal et al., 2021)."""
    ordered = np.sort(score_matrix(scores), axis=None)
    quarter = len(ordered) // 4
    return float(ordered[quarter : len(ordered) - quarter].mean())


def probability_of_improvement(old: RunScores, new: RunScores) -> float:
    """Return how often a run of `new` beat a run of `old` on the same game. A tie is half a win."""
    return fmean((np.sign(np.subtract.outer(new[g], old[g])).mean() + 1) / 2 for g in old)


def score_matrix(scores: RunScores) -> NDArray[np.float64]:
    """Return [runs, games] scores. So that games count equally, any extra runs are dropped."""
    return np.array(list(zip(*scores.values(), strict=False)))


def _shares(scores: RunScores, weights: Mapping[str, float] | None) -> dict[str, float]:
    weights = weights or dict.fromkeys(scores, 1.0)
    total = sum(weights[game] for game in scores)
    return {game: weights[game] / total for game in scores}


def _welch_interval(samples: list[tuple[float, Sequence[float]]], error_rate: float) -> Interval:
    """Return Welch's t interval of a weighted sum of means, from (weight, sample) pairs."""
    value = sum(weight * fmean(sample) for weight, sample in samples)
    if any(len(sample) < 2 for _, sample in samples):
        return Interval(value)
    terms = [(weight**2 * _variance_of_mean(sample), len(sample)) for weight, sample in samples]
    if (error := math.sqrt(sum(variance for variance, _ in terms))) < _NO_VARIATION:
        return Interval(value)
    from scipy.special import stdtrit  # Late, since training and the grader's hooks import this.

    satterthwaite = error**4 / sum(variance**2 / (size - 1) for variance, size in terms)
    degrees_of_freedom = max(1.0, _HEAVY_TAIL_FACTOR * satterthwaite)
    margin = float(stdtrit(degrees_of_freedom, 1 - error_rate / 2)) * error
    return Interval(value, value - margin, value + margin)


def _variance_of_mean(sample: Sequence[float]) -> float:
    mean = fmean(sample)
    return math.fsum([(each - mean) ** 2 for each in sample]) / (len(sample) - 1) / len(sample)


@dataclass(frozen=True)
class Estimate:
    """A mean with its standard error. Over episodes, it describes only the agent that played."""

    mean: float
    error: float | None  # The standard error, or None if there was only one sample.

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        error = math.sqrt(_variance_of_mean(samples)) if len(samples) > 1 else None
        return cls(fmean(samples), error)

    @classmethod
    def mean_of(cls, estimates: Sequence["Estimate"]) -> "Estimate":
        """Return the mean of independent estimates."""
        errors = [each.error for each in estimates if each.error is not None]
        error = math.hypot(*errors) / len(errors) if len(errors) == len(estimates) else None
        return cls(fmean(each.mean for each in estimates), error)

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
