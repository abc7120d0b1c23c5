"""The runs of one method, and the statistics that a report computes from them."""

from typing import NamedTuple

import numpy as np

from evaluator.scoring.aggregates import ScoreSample
from procgen_kit.reports.paper.run_loader import Floats, Run

STEPS, SECONDS, RETURN = 0, 1, 2  # The columns of a run's `train` and `test` curves.
_POINTS = 200


class Band(NamedTuple):
    x: Floats
    mean: Floats
    deviation: Floats


class Method:
    def __init__(self, name: str, runs: list[Run]) -> None:
        self.name, self.runs = name, runs
        self.games: dict[str, list[Run]] = {}
        for run in sorted(runs, key=lambda each: each.game):
            self.games.setdefault(run.game, []).append(run)

    def returns(self, game: str) -> list[float]:
        return [float(np.mean(run.final_returns)) for run in self.games[game]]

    def scores(self, game: str) -> list[float]:
        return [float(np.mean(_final_scores(run))) for run in self.games[game]]

    def mean_score(self, games: list[str]) -> float:
        return float(np.mean([np.mean(self.scores(game)) for game in games]))

    def sample(self, games: list[str]) -> ScoreSample:
        """Return the scores to bootstrap. Games need equal numbers of runs: extras are dropped."""
        by_seed = zip(*(self.games[game] for game in games), strict=False)
        return ScoreSample([[_final_scores(run).tolist() for run in runs] for runs in by_seed])

    def curve(self, game: str) -> Band | None:
        """The training return's mean and standard deviation over the runs that reach each step."""
        curves = [run.train for run in self.games[game] if len(run.train)]
        if not curves:
            return None
        first, last = min(c[0, STEPS] for c in curves), max(c[-1, STEPS] for c in curves)
        x = np.linspace(first, last, _POINTS)
        resampled = [np.interp(x, c[:, STEPS], c[:, RETURN], np.nan, np.nan) for c in curves]
        returns = np.ma.masked_invalid(resampled)
        return Band(x, returns.mean(0).filled(np.nan), returns.std(0, ddof=1).filled(0))

    def aggregate(self, games: list[str], axis: int, test: bool = False) -> Band | None:
        """The mean score over `games` and its standard error, in the range that all games cover."""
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
        x = np.linspace(first, last, _POINTS)
        means, variances = [], []
        for runs in by_game:
            scores = np.ma.masked_invalid(
                [np.interp(x, c[:, axis], _scores(r, c[:, RETURN]), right=np.nan) for r, c in runs]
            )
            means.append(scores.mean(0).filled(np.nan))
            variances.append((scores.var(0, ddof=1) / scores.count(0)).filled(0))
        return Band(x, np.mean(means, 0), np.sqrt(np.sum(variances, 0)) / len(games))

    def gap(self, games: list[str]) -> tuple[float, float] | None:
        """The final mean (train, test) scores, or None unless every game has a run with both."""
        by_game = [
            [r for r in self.games[game] if len(r.train) and r.basis != "training"]
            for game in games
        ]
        if not all(by_game):
            return None
        train = [np.mean([_scores(r, r.train[-1:, RETURN]) for r in runs]) for runs in by_game]
        test = [np.mean([_final_scores(run).mean() for run in runs]) for runs in by_game]
        return float(np.mean(train)), float(np.mean(test))


def _scores(run: Run, returns: Floats) -> Floats:
    return run.settings.score_range.score(returns)


def _final_scores(run: Run) -> Floats:
    return _scores(run, np.array(run.final_returns))


def shared_games(methods: list[Method]) -> list[str]:
    """Return the games that every method has played. Only means over these are comparable."""
    return sorted(set(methods[0].games).intersection(*(each.games for each in methods)))
