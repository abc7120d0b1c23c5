"""One method's runs, and the statistics that a report takes from them."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from evaluator.scoring.aggregates import ScoreSample
from procgen_kit.reports.paper.run_loader import Floats, Run

STEPS, SECONDS = 0, 1
_POINTS = 200


class Band(NamedTuple):
    x: Floats
    mean: Floats
    deviation: Floats


class Method:
    def __init__(self, name: str, runs: list[Run]) -> None:
        self.name, self.runs = name, runs
        self.games: dict[str, list[Run]] = defaultdict(list)
        for run in sorted(runs, key=lambda each: each.game):
            self.games[run.game].append(run)
        self.games = dict(self.games)

    def returns(self, game: str) -> list[float]:
        return [float(np.mean(run.final)) for run in self.games[game]]

    def scores(self, game: str) -> list[float]:
        return [float(np.mean(_scored(run, np.array(run.final)))) for run in self.games[game]]

    def mean_score(self, games: list[str]) -> float:
        return float(np.mean([np.mean(self.scores(game)) for game in games]))

    def sample(self, games: list[str]) -> ScoreSample:
        """It needs as many runs of each game, so any beyond the fewest are left out."""
        by_seed = zip(*(self.games[game] for game in games), strict=False)
        return ScoreSample(
            [[_scored(run, np.array(run.final)).tolist() for run in runs] for runs in by_seed]
        )

    def curve(self, game: str) -> Band | None:
        """Returns against steps. Each point is over the runs that have come so far."""
        curves = [run.train for run in self.games[game] if len(run.train)]
        if not curves:
            return None
        x = np.linspace(
            min(c[0, STEPS] for c in curves), max(c[-1, STEPS] for c in curves), _POINTS
        )
        found = np.ma.masked_invalid(
            [np.interp(x, c[:, STEPS], c[:, 2], np.nan, np.nan) for c in curves]
        )
        return Band(x, found.mean(0).filled(np.nan), found.std(0, ddof=1).filled(0))

    def aggregate(self, games: list[str], axis: int, test: bool = False) -> Band | None:
        """The mean score over the games, as far as all of them go, and its standard error."""
        by_game = [
            [(run, c) for run in self.games[game] if len(c := run.test if test else run.train)]
            for game in games
        ]
        if not all(by_game):
            return None
        first = max(c[0, axis] for runs in by_game for _, c in runs)
        last = min(max(c[-1, axis] for _, c in runs) for runs in by_game)
        if first > last:
            return None
        x, means, variances = np.linspace(first, last, _POINTS), [], []
        for runs in by_game:
            found = np.ma.masked_invalid(
                [np.interp(x, c[:, axis], _scored(run, c[:, 2]), right=np.nan) for run, c in runs]
            )
            means.append(found.mean(0).filled(np.nan))
            variances.append((found.var(0, ddof=1) / found.count(0)).filled(0))
        return Band(x, np.mean(means, 0), np.sqrt(np.sum(variances, 0)) / len(games))

    def gap(self, games: list[str]) -> tuple[float, float] | None:
        """The last mean score in training, and on other levels, if every game has both."""
        by_game = [
            [r for r in self.games[game] if len(r.train) and r.basis != "training"]
            for game in games
        ]
        if not all(by_game):
            return None
        train = [np.mean([_scored(run, run.train[-1:, 2]) for run in runs]) for runs in by_game]
        test = [
            np.mean([_scored(run, np.array(run.final)).mean() for run in runs]) for runs in by_game
        ]
        return float(np.mean(train)), float(np.mean(test))


def _scored(run: Run, returns: Floats) -> Floats:
    return run.settings.score_range.score(returns)


def shared_games(methods: list[Method]) -> list[str]:
    """Those that all of them have played. A mean over any other would compare unlike things."""
    return sorted(set(methods[0].games).intersection(*(each.games for each in methods)))
