"""Aggregate scores over games, with bootstrap confidence intervals (Agarwal et al., 2021).

Scores have shape [runs, games]. Each statistic also accepts any number of leading batch axes.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]
RESAMPLES = 10_000
MIN_EPISODES = 5
"""With one run of fewer episodes than this on each game, no interval is given."""


class Interval(NamedTuple):
    """A point estimate and its 95% percentile bootstrap confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float | Scores, resampled: Scores) -> "Interval":
        return cls(float(value), *np.percentile(resampled, [2.5, 97.5]).tolist())

    @property
    def known(self) -> bool:
        """False if the samples were too few or all alike, and so say nothing of the uncertainty."""
        return not math.isclose(self.low, self.high, abs_tol=1e-9)

    def __format__(self, spec: str) -> str:
        if not self.known:
            return f"{self.value:{spec}}"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def mean(scores: Scores) -> Scores:
    """Return the competition's score: the mean over games of each game's mean over runs."""
    return scores.mean((-2, -1))


def weighted_mean(scores: Scores, weights: Sequence[float]) -> Scores:
    """Return the weighted mean over games of each game's mean over runs."""
    return np.average(scores.mean(-2), axis=-1, weights=weights)


def interquartile_mean(scores: Scores) -> Scores:
    """Return the IQM: the mean of the middle 50% of the scores of all runs on all games."""
    ordered = np.sort(scores.reshape(*scores.shape[:-2], -1))
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(-1)


def probability_of_improvement(before: Scores, after: Scores) -> Scores:
    """Return the probability that a run of `after` beats a run of `before` on a random game.

    A tie counts as half a win.
    """
    runs = range(after.shape[-2])  # One at a time: all pairs at once would take runs² memory.
    signs = [mean(np.sign(after[..., [run], :] - before)) for run in runs]
    return (np.mean(signs, axis=0) + 1) / 2


class ScoreSample:
    """An evaluation's scores, together with bootstrap resamples of them."""

    def __init__(self, episodes: Sequence[Sequence[Sequence[float]]], seed: int = 0) -> None:
        """`episodes[run][game]` lists the score of each episode.

        The bootstrap is stratified: each game's runs are resampled independently. With a single
        run, its episodes are resampled instead, which ignores the variation between training runs.
        """
        self.scores = np.array([[np.mean(game) for game in run] for run in episodes])
        rng = np.random.default_rng(seed)
        runs, games = self.scores.shape
        self.enough = runs > 1 or max(map(len, episodes[0])) >= MIN_EPISODES
        if not self.enough:
            self.resampled = self.scores[None]
        elif runs > 1:
            drawn = rng.integers(runs, size=(RESAMPLES, runs, games))
            self.resampled = self.scores[drawn, np.arange(games)]
        else:
            means = [_resampled_means(game, rng) for game in episodes[0]]
            self.resampled = np.stack(means, -1)[:, None, :]

    def interval(self, statistic: Callable[[Scores], Scores]) -> Interval:
        return Interval.of(statistic(self.scores), statistic(self.resampled))


def _resampled_means(samples: Sequence[float], rng: np.random.Generator) -> Scores:
    """Bootstrap the mean by drawing a count per distinct value, which is fast as there are few."""
    values, counts = np.unique(samples, return_counts=True)
    return rng.multinomial(len(samples), counts / len(samples), RESAMPLES) @ values / len(samples)
