"""What the rounds so far say about an idea: its difference from the baseline, and its cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from evaluator.documents.errors import Failure
from evaluator.documents.text import format_duration
from evaluator.judging.curves import DIVERGED
from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.results import GameResult, Verdict, is_conclusive
from evaluator.judging.summary import EvaluationSummary
from evaluator.rules.rules import Rules
from evaluator.scoring.statistics import error_rate_per_round, score_difference

SIDES = ("baseline", "idea")
_FAILURES_TO_GIVE_UP = 3


class Cost(NamedTuple):
    """The mean over one side's runs."""

    steps: float
    training_seconds: float
    rollout_seconds: float

    @classmethod
    def of(cls, results: Sequence[GameResult]) -> "Cost":
        return cls(
            fmean(each.training.steps for each in results),
            fmean(each.training.wall_seconds for each in results),
            fmean(each.rollout.wall_seconds for each in results),
        )


class GameDifference(NamedTuple):
    baseline: float
    idea: float
    difference: float


@dataclass(frozen=True)
class Side:
    """The baseline's or the idea's runs in the rounds so far."""

    folder: EvaluationFolder
    results: list[GameResult]
    scores: dict[str, list[float]]

    @property
    def mean_score(self) -> float:
        return fmean(map(fmean, self.scores.values()))

    @property
    def cost(self) -> Cost:
        return Cost.of(self.results)


class Outcome:
    def __init__(self, folders: dict[str, EvaluationFolder], seeds: range) -> None:
        """Raises `Failure` if the judge could not finish one of the runs of `seeds`."""
        self.seeds = seeds
        self.rules = folders["idea"].record().plan.rules
        self.sides = {name: _read_side(name, folders[name], seeds) for name in SIDES}
        baseline, idea = (self.sides[name].scores for name in SIDES)
        self.difference = score_difference(baseline, idea, error_rate_per_round(self.rules.seeds))
        self.games = {
            game: GameDifference(old := fmean(baseline[game]), new := fmean(idea[game]), new - old)
            for game in baseline
        }

    @property
    def conclusion(self) -> str:
        """The sentence that follows the verdict."""
        value, low, high = self.difference
        change = f"The mean score changes by {value:+.3f}"
        if low is None or high is None:
            return f"{change}. These runs give no interval, so use more games or seeds."
        change += f" (95% interval: {low:+.3f} to {high:+.3f})."
        if self.difference.verdict != "undecided":
            return change
        return f"{change} A gain above {high:.3f} is ruled out, and so is a loss above {-low:.3f}."

    @property
    def had_same_hardware(self) -> bool:
        hosts = [r.provenance["hardware"] for side in self.sides.values() for r in side.results]
        return len({(host["cpu"], host["cpus"], host["gpu"]) for host in hosts}) == 1

    def notes(self) -> Iterator[str]:
        for name, side in self.sides.items():
            yield from _run_notes(name, side.results, self.rules)
        baseline, idea = (self.sides[name] for name in SIDES)
        if not math.isclose(baseline.cost.steps, idea.cost.steps, rel_tol=0.05):
            yield (
                f"The idea trained for {idea.cost.steps:,.0f} steps and the baseline for "
                f"{baseline.cost.steps:,.0f}, so the difference is not only one of quality."
            )
        results = [*baseline.results, *idea.results]
        if not self.had_same_hardware:
            yield "The runs had different hardware, so their times are not comparable."
        yield from dict.fromkeys(note for each in results for note in each.notes)


def check_not_broken(name: str, folder: EvaluationFolder) -> None:
    """Raise `Failure` if the side's first runs have all failed, which suggests a bug."""
    summary = EvaluationSummary(folder)
    results = list(filter(is_conclusive, summary.results.values()))
    enough = min(_FAILURES_TO_GIVE_UP, len(summary.rules.games))
    if len(results) >= enough and not any(each.verdict.passed for each in results):
        first = results[0]
        lines = [f"No verdict: every run of the {name} has failed. On {first.game}: {first.detail}"]
        logs = (
            f"Its logs are in {folder.game(first.game, first.seed)}. If the cause was not in your "
            f"code, delete {folder.path} and try again."
        )
        raise SideBroken("\n    ".join([*lines, *first.log_tail]) + f"\n{logs}")


class SideBroken(Failure):
    """The idea or its baseline does not run, so comparing their scores would say nothing."""


def _read_side(name: str, folder: EvaluationFolder, seeds: range) -> Side:
    summary = EvaluationSummary(folder)
    for game, seed in summary.missing:
        if seed in seeds:
            why = result.detail if (result := summary.results.get((game, seed))) else ""
            raise Failure(
                f"No verdict: the judge could not finish the {name} on {game}: {why}\n"
                "Repeat the command to judge that run again."
            )
    results = [result for result in summary.results.values() if result.seed in seeds]
    return Side(folder, results, summary.run_scores(seeds))


def _run_notes(name: str, results: list[GameResult], rules: Rules) -> Iterator[str]:
    problems = {
        "failed, and is scored at the minimum return,": lambda r: not r.verdict.passed,
        "took no training step": lambda r: r.verdict is Verdict.UNTRAINED,
        "diverged": lambda r: DIVERGED in r.detail,
        "crashed in training, and played its last checkpoint,": (
            lambda r: r.verdict.passed and r.training.exit_status
        ),
        f"trained for longer than the rules' {format_duration(rules.train_time)}": (
            lambda r: r.training.seconds > rules.train_time
        ),
        f"rolled out for longer than the rules' {format_duration(rules.rollout_time)}": (
            lambda r: r.rollout.seconds > rules.rollout_time
        ),
    }
    for problem, applies in problems.items():
        if runs := [f"{each.game}/{each.seed}" for each in results if applies(each)]:
            yield f"The {name} {problem} on {', '.join(runs)}."
