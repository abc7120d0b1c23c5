"""The runs of one method, and the statistics that are computed from them."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from procgen_kit.results.measurements import SourceKind
from procgen_kit.results.names import levels_text, steps_text
from procgen_kit.results.run import STEP_LIMITS, STEPS, VALUE, Floats, Run, game_options

_POINTS = 200
_STEPS_TOLERANCE = 0.05


class Band(NamedTuple):
    x: Floats
    mean: Floats
    deviation: Floats


class TrainAndTest(NamedTuple):
    """Each seed's mean return on one game. Without a valid pair, one of the lists is empty."""

    train: list[float]
    test: list[float]
    steps: int

    @property
    def gap(self) -> list[float]:
        return [train - test for train, test in zip(self.train, self.test, strict=False)]


class Method:
    """The runs that `RunLoader` chose. They share a mode, levels and the source of each figure."""

    def __init__(self, name: str, runs: list[Run]) -> None:
        self.name, self.runs = name, runs
        self.levels = runs[0].settings.num_levels
        self.source = runs[0].finals[0].source
        self.gap_source = runs[0].gaps[0].source if runs[0].gaps else None
        self.has_test_returns = self.source.kind not in (SourceKind.TRAINING, SourceKind.FAILURES)
        self.options = game_options(runs[0].settings)
        self.finished = not any(run.unfinished for run in runs)
        self.games: dict[str, list[Run]] = {}
        for run in sorted(runs, key=lambda each: each.game):
            self.games.setdefault(run.game, []).append(run)

    @property
    def games_ended_by_clock(self) -> list[str]:
        """The games that ran out of time, if other games reached the step limit."""
        if self.source.kind is SourceKind.JUDGE:  # The rules' time limit is part of the result.
            return []
        if not any(run.stopped_by in STEP_LIMITS for run in self.runs):
            return []
        return sorted({run.game for run in self.runs if run.stopped_by == "time_total_s"})

    @property
    def steps(self) -> int:
        return max(run.steps for run in self.runs)

    @property
    def budget(self) -> str:
        limit = self.runs[0].stop.timesteps_total
        reached = limit and math.isclose(limit, self.steps, rel_tol=_STEPS_TOLERANCE)
        return steps_text(limit if limit and (reached or not self.finished) else self.steps)

    def has_budget_of(self, other: "Method") -> bool:
        """Whether both had the same limits, or trained for about as many steps all the same."""
        if self.runs[0].stop == other.runs[0].stop:
            return True
        finished = self.finished and other.finished
        close = math.isclose(self.steps, other.steps, rel_tol=_STEPS_TOLERANCE)
        return close if finished else self.budget == other.budget

    def unlike(self, other: "Method") -> tuple[str, str] | None:
        """If the two methods had different tasks, describe how each trained."""
        modes = [each.runs[0].settings.distribution_mode for each in (self, other)]
        if modes[0] != modes[1]:
            return f"in {modes[0]} mode", f"in {modes[1]} mode"
        if self.levels != other.levels:
            return f"on {levels_text(self.levels)}", f"on {levels_text(other.levels)}"
        if self.options != other.options:
            standard = "the standard game options"
            return f"with {self.options or standard}", f"with {other.options or standard}"
        return None if self.has_budget_of(other) else (f"for {self.budget}", f"for {other.budget}")

    def returns(self, game: str) -> list[float]:
        return [fmean(run.returns) for run in self.games[game]]

    def score(self, game: str, mean_return: float) -> float:
        return self.games[game][0].settings.score_range.score(mean_return)

    def scores(self, game: str) -> list[float]:
        return [self.score(game, each) for each in self.returns(game)]

    def mean_score(self, games: list[str]) -> float:
        return fmean(fmean(self.scores(game)) for game in games)

    def run_scores(self, games: Iterable[str]) -> dict[str, list[float]]:
        return {game: self.scores(game) for game in games}

    def curve(self, game: str, test: bool = False) -> Band | None:
        """The return's mean and standard deviation over the runs that reach each step."""
        return _band([run.test if test else run.train for run in self.games.get(game, ())])

    def diagnostic(self, game: str, key: str) -> Band | None:
        runs = self.games.get(game, ())
        return _band([run.diagnostics[key] for run in runs if key in run.diagnostics])

    def aggregate(self, games: list[str], axis: int, test: bool = False) -> Band | None:
        """The mean score over `games` and its standard error, in the range that all games cover."""
        by_game = {
            game: [c for run in self.games[game] if len(c := run.test if test else run.train)]
            for game in games
        }
        if not all(by_game.values()):
            return None
        first = max(c[0, axis] for curves in by_game.values() for c in curves)
        last = min(max(c[-1, axis] for c in curves) for curves in by_game.values())
        if first > last:
            return None
        x = np.linspace(first, last, _POINTS)
        means, variances = [], []
        for game, curves in by_game.items():
            returns = np.array(
                [np.interp(x, c[:, axis], c[:, VALUE], right=np.nan) for c in curves]
            )
            scores = np.ma.masked_invalid(self.games[game][0].settings.score_range.score(returns))
            means.append(scores.mean(0).filled(np.nan))
            variances.append((scores.var(0, ddof=1) / scores.count(0)).filled(np.nan))
        # Where any game has only one run, the error is unknown, and no band is drawn.
        error = np.nan_to_num(np.sqrt(np.sum(variances, 0))) / len(games)
        return Band(x, np.mean(means, 0), error)

    def train_and_test(self, game: str) -> TrainAndTest:
        measured = [(run.gaps or run.finals)[0] for run in self.games[game]]
        returns = [each.mean for each in measured]
        steps = round(fmean(each.steps for each in measured))
        if not self.has_test_returns:
            return TrainAndTest(returns, [], steps)
        train = [each.train_return for each in measured if each.train_return is not None]
        return TrainAndTest(train, returns, steps)

    def gap(self, games: list[str]) -> tuple[float, float] | None:
        """The final mean (train, test) scores, or None if the runs have no valid pair."""
        if not self.gap_source:
            return None
        results = {game: self.train_and_test(game) for game in games}
        train = fmean(self.score(game, fmean(each.train)) for game, each in results.items())
        test = fmean(self.score(game, fmean(each.test)) for game, each in results.items())
        return train, test


def _band(curves: Sequence[Floats]) -> Band | None:
    if not (curves := [each for each in curves if len(each)]):
        return None
    first, last = min(c[0, STEPS] for c in curves), max(c[-1, STEPS] for c in curves)
    x = np.linspace(first, last, _POINTS)
    resampled = [np.interp(x, c[:, STEPS], c[:, VALUE], np.nan, np.nan) for c in curves]
    values = np.ma.masked_invalid(resampled)
    return Band(x, values.mean(0).filled(np.nan), values.std(0, ddof=1).filled(0))


def ranked(methods: list[Method]) -> list[Method]:
    """Sort best first. Scores decide only between methods that had one task and kind of result."""
    tasks = sorted(methods, key=lambda each: (not each.options, not each.levels, each.steps))
    tested = {game for each in methods for game in each.games}
    shared = [game for game in sorted(tested) if all(game in each.games for each in methods)]

    def rank(method: Method) -> tuple[float, ...]:
        task = next(index for index, other in enumerate(tasks) if not method.unlike(other))
        kind = (method.has_test_returns, method.finished, len(method.games), task)
        return *kind, method.mean_score(shared or list(method.games))

    return sorted(methods, key=rank, reverse=True)
