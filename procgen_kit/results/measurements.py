"""A run's final returns and their source, and the choice of one source for a method's runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

from procgen_kit.runs.rollouts import Rollout


class SourceKind(StrEnum):
    """Where returns come from, best first. A gap has two sources: train's, then test's."""

    ROLLOUT_PAIR = "rollouts on the training levels and on all levels"
    TRAINING_AND_TEST = "training and tests"
    TRAINING_AND_JUDGE = "training and the judge"
    TRAINING_AND_ROLLOUT = "training and rollouts"
    JUDGE = "the judge"
    ROLLOUTS = "rollouts"
    TESTS = "tests"
    TRAINING = "training"
    FAILURES = "failed runs"


_HAVE_NO_SETTINGS = (SourceKind.JUDGE, SourceKind.TESTS, SourceKind.TRAINING, SourceKind.FAILURES)


class Source(NamedTuple):
    """How returns were measured. Only returns with equal sources may be averaged."""

    kind: SourceKind
    temperature: float = 1.0
    repeat_penalty: float = 0.0
    ensemble: int = 1
    best_checkpoint: bool = False

    @property
    def acts_as_in_training(self) -> bool:
        return (self.temperature, self.repeat_penalty, self.ensemble) == (1, 0, 1)

    @property
    def settings(self) -> str:
        parts = [f"temperature {self.temperature:g}"]
        if self.repeat_penalty:
            parts.append(f"repeat_penalty {self.repeat_penalty:g}")
        if self.ensemble > 1:
            parts.append(f"ensemble of {self.ensemble}")
        if self.best_checkpoint:
            parts.append("best checkpoint")
        return ", ".join(parts)

    def __str__(self) -> str:
        if self.kind in _HAVE_NO_SETTINGS:
            return str(self.kind)
        return f"{self.kind} at {self.settings}"


class Measurement(NamedTuple):
    source: Source
    returns: tuple[float, ...]
    """Each episode's return. Tests and training store only a mean, which is the one entry."""
    steps: int
    """The steps for which the measured policy had trained."""
    rollout: Rollout | None = None
    too_few_episodes: bool = False
    """Whether this is a quick rollout, and the run's tests or training are better evidence."""
    train_return: float | None = None
    """For a gap: the same policy's mean return on its training levels, with the same settings."""

    @classmethod
    def of_rollout(cls, rollout: Rollout, best_checkpoint: bool = False) -> "Measurement":
        settings = (rollout.temperature, rollout.repeat_penalty, 1 + len(rollout.ensemble))
        source = Source(SourceKind.ROLLOUTS, *settings, best_checkpoint)
        return cls(source, rollout.returns, rollout.trained_steps, rollout)

    @property
    def mean(self) -> float:
        return fmean(self.returns)

    @property
    def preference(self) -> tuple[float, ...]:
        """Higher is better. The return plays no part, since taking the highest would bias it."""
        rank = list(SourceKind).index(self.source.kind)
        is_whole = not (self.rollout and self.rollout.is_cut_short)
        finished = self.rollout.finished if self.rollout else 0.0
        return not self.too_few_episodes, -rank, is_whole, len(self.returns), finished

    def paired_with(self, train_return: float, kind: SourceKind) -> "Measurement":
        return self._replace(source=self.source._replace(kind=kind), train_return=train_return)


def best_of_each_source(measurements: Iterable[Measurement]) -> tuple[Measurement, ...]:
    """Return one measurement for each source, best first."""
    best: dict[Source, Measurement] = {}
    for each in sorted(measurements, key=lambda each: each.preference, reverse=True):
        best.setdefault(each.source, each)
    return tuple(best.values())


def commonest_source(by_run: Sequence[Sequence[Measurement]]) -> Source | None:
    """Return the best of the sources that the most runs have, or None if no run has any."""
    preferences = defaultdict(list)
    for measurements in by_run:
        for each in measurements:
            preferences[each.source].append(each.preference)
    return max(preferences, key=lambda s: (len(preferences[s]), min(preferences[s])), default=None)
