"""Compute an evaluation's scores from its stored results, and compare two evaluations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evaluator.documents.errors import InputError
from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.results import GameResult, Verdict, is_conclusive
from evaluator.rules.published import comparable, published_return
from evaluator.scoring import aggregates
from evaluator.scoring.aggregates import Interval, ScoreSample
from evaluator.scoring.estimates import Estimate

_ONE_SEED_CAVEAT = (
    "With one seed per game, the intervals cover only the variation between episodes. They omit "
    "the variation between training runs, which is usually larger."
)
ONE_SEED = f"{_ONE_SEED_CAVEAT} Use --seeds 3 or more."
TOO_FEW = f"With fewer than {aggregates.MIN_EPISODES} episodes per game, scores have no interval."


def seed_caveats(seeds: int) -> list[str]:
    """Return the warning, if any, that intervals from this many seeds per game need."""
    if seeds == 1:
        return [_ONE_SEED_CAVEAT]
    too_narrow = f"With only {seeds} seeds per game, the intervals tend to be too narrow."
    return [too_narrow] if seeds < 5 else []


class EvaluationSummary:
    def __init__(self, folder: EvaluationFolder) -> None:
        self.folder, self.record = folder, folder.record()
        self.rules = self.record.plan.rules
        found = {pair: folder.result(*pair) for pair in sorted(self.record.plan.pairs)}
        self.results = {pair: result for pair, result in found.items() if result}
        # Read each result once, since a grader summarises evaluations that are still running.
        self.missing = [pair for pair in self.record.plan.pairs if not is_conclusive(found[pair])]

    def sample(self, games: Sequence[str], seed: int = 0) -> ScoreSample:
        runs = range(self.rules.seeds)
        episodes = [[self.results[game, run].episode_scores for game in games] for run in runs]
        return ScoreSample(episodes, seed)

    def overall(self) -> dict[str, Interval] | None:
        """Return the mean and IQM scores, or None while any game lacks a valid result."""
        if self.missing:
            return None
        games, weights = zip(*self.record.plan.weights.items(), strict=True)
        sample = self.sample(games)
        return {
            "mean": sample.interval(lambda scores: aggregates.weighted_mean(scores, weights)),
            "interquartile_mean": sample.interval(aggregates.interquartile_mean),
        }

    def game_score(self, game: str) -> Estimate:
        """Return a game's score. Its standard error is over runs, or over episodes for one run."""
        runs = [self.results[game, seed].episode_scores for seed in range(self.rules.seeds)]
        return Estimate.of(runs[0] if len(runs) == 1 else [float(np.mean(run)) for run in runs])

    def published_score(self, result: GameResult) -> float | None:
        """Return published PPO's score at the number of steps that `result` trained for."""
        if not (comparable(self.rules) and result.game in self.rules.games):
            return None
        mean = published_return(result.game, self.rules.track, result.training.steps)
        return None if mean is None else result.score_range.score(mean)

    def notes(self) -> list[str]:
        notes = [note for result in self.results.values() for note in result.notes]
        notes = [*self.record.left_out, *dict.fromkeys(notes)]
        if self.rules.seeds == 1 and not self.missing:
            notes.append(ONE_SEED if self.rules.episodes >= aggregates.MIN_EPISODES else TOO_FEW)
        elif not self.missing:
            notes += seed_caveats(self.rules.seeds)
        return notes

    def as_json(self) -> dict[str, Any]:
        overall = self.overall()
        return {
            "folder": str(self.folder.path),
            "name": self.record.title,
            "commit": self.record.commit,
            **self.record.plan.model_dump(mode="json"),
            "scaled_down": self.rules.departures(),
            "overall": overall and {name: each._asdict() for name, each in overall.items()},
            "games": [self._row(result) for result in self.results.values()],
            "missing": self.missing,
            "notes": self.notes(),
        }

    def _row(self, result: GameResult) -> dict[str, Any]:
        returns = Estimate.of(result.counted_returns)
        scored = result.verdict is not Verdict.EVALUATOR_FAULT
        return result.model_dump(mode="json", exclude={"returns", "provenance", "notes"}) | {
            "mean_return": returns.mean if scored else None,
            "standard_error": returns.error,
            "score": result.score_range.score(returns.mean) if scored else None,
            "published_score": self.published_score(result),
        }


@dataclass(frozen=True)
class EvaluationComparison:
    games: dict[str, tuple[Estimate, Estimate]]
    difference: Interval  # B's mean score minus A's mean score.
    probability: Interval  # The probability that a run of B beats a run of A on a random game.
    notes: list[str]


def compare(a: EvaluationSummary, b: EvaluationSummary) -> EvaluationComparison:
    if a.rules.distribution_mode != b.rules.distribution_mode:
        raise InputError(
            f"{a.folder.path} was judged in {a.rules.distribution_mode} mode and {b.folder.path} "
            f"in {b.rules.distribution_mode} mode, so their scores are not comparable. "
            "Evaluate both in one mode."
        )
    for each in (a, b):
        if each.missing:
            raise InputError(
                f"{each.folder.path}: no result yet for {len(each.missing)} of its runs. "
                "Run its evaluate command again to finish."
            )
    games = [game for game in a.rules.games if game in b.rules.games]
    if not games:
        raise InputError(f"{a.folder.path} and {b.folder.path} have no game in common.")
    before, after = a.sample(games, seed=0), b.sample(games, seed=1)
    mean, improvement = aggregates.mean, aggregates.probability_of_improvement

    notes = []
    if differing := [k for k, value in a.rules if value != getattr(b.rules, k) and k != "seeds"]:
        notes.append(f"A and B were judged by different rules: {', '.join(differing)}.")
    for name, each in (("A", a), ("B", b)):
        if departures := each.rules.departures():
            notes.append(f"{name} is scaled down or altered: {'; '.join(departures)}.")
        if failed := sorted({r.game for r in each.results.values() if not r.verdict.passed}):
            notes.append(f"{name} failed {', '.join(failed)}, scored at the minimum return.")
    seeds = min(a.rules.seeds, b.rules.seeds)
    notes += [ONE_SEED] if seeds == 1 else seed_caveats(seeds)
    if not (before.enough and after.enough):  # An interval would cover only one side's variation.
        before.resampled, after.resampled = before.scores[None], after.scores[None]
    gain = mean(after.scores) - mean(before.scores)
    difference = Interval.of(gain, mean(after.resampled) - mean(before.resampled))
    wins = improvement(before.scores, after.scores)
    probability = Interval.of(wins, improvement(before.resampled, after.resampled))
    by_game = {game: (a.game_score(game), b.game_score(game)) for game in games}
    return EvaluationComparison(by_game, difference, probability, notes)
