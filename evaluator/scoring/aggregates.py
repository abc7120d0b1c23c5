"""Scores over many games, with their intervals, after Agarwal et al. (2021).

Scores are shaped [runs, games]. The statistics take any number of axes before those.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]
RESAMPLES = 10_000


class Interval(NamedTuple):
    """An estimate, and its 95% percentile bootstrap interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float | Scores, resampled: Scores) -> "Interval":
        return cls(float(value), *np.percentile(resampled, [2.5, 97.5]).tolist())

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def mean(scores: Scores) -> Scores:
    """The competition's score: each game's mean over its runs, and the mean of those."""
    return scores.mean((-2, -1))


def weighted_mean(scores: Scores, weights: Sequence[float]) -> Scores:
    """As `mean`, with a weight for each game."""
    return np.average(scores.mean(-2), axis=-1, weights=weights)


def interquartile_mean(scores: Scores) -> Scores:
    """The mean of the middle half of all runs' scores on all games."""
    ordered = np.sort(scores.reshape(*scores.shape[:-2], -1))
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(-1)


def probability_of_improvement(before: Scores, after: Scores) -> Scores:
    """The chance that a run of `after` beats one of `before` on a game drawn at random.

    A tie counts as half a win.
    """
    gaps = after[..., :, None, :] - before[..., None, :, :]
    return (np.sign(gaps).mean((-3, -2, -1)) + 1) / 2


class ScoreSample:
    """An evaluation's scores, and those of evaluations that might have been."""

    def __init__(self, episodes: Sequence[Sequence[Sequence[float]]], seed: int = 0) -> None:
        """`episodes[run][game]` holds the score of each episode.

        The bootstrap is stratified: each game's runs are resampled on their own. With one run there
        is nothing to resample but its episodes, which leaves out the luck of training.
        """
        self.scores = np.array([[np.mean(game) for game in run] for run in episodes])
        rng, (runs, games) = np.random.default_rng(seed), self.scores.shape
        if runs > 1:
            drawn = rng.integers(runs, size=(RESAMPLES, runs, games))
            self.resampled = self.scores[drawn, np.arange(games)]
        else:
            means = [_resampled_means(game, rng) for game in episodes[0]]
            self.resampled = np.stack(means, -1)[:, None, :]

    def interval(self, statistic: Callable[[Scores], Scores]) -> Interval:
        return Interval.of(statistic(self.scores), statistic(self.resampled))


def _resampled_means(samples: Sequence[float], rng: np.random.Generator) -> Scores:
    """Returns take few distinct values, so drawing how often each comes up is far quicker."""
    values, counts = np.unique(samples, return_counts=True)
    return rng.multinomial(len(samples), counts / len(samples), RESAMPLES) @ values / len(samples)
