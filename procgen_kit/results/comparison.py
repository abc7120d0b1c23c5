"""Compare the results at two paths, if they are results of one task."""

from dataclasses import dataclass
from pathlib import Path

from evaluator.documents.errors import InputError
from evaluator.documents.text import pluralise
from evaluator.scoring.statistics import (
    ERROR_RATE,
    Interval,
    probability_of_improvement,
    score_difference,
)
from procgen_kit.results.measurements import SourceKind
from procgen_kit.results.methods import Method, ranked
from procgen_kit.results.run_loader import RunLoader


@dataclass(frozen=True)
class Comparison:
    a: Method
    b: Method
    games: list[str]
    difference: Interval
    """B's mean score minus A's."""
    probability_of_improvement: float
    notes: list[str]


def compare(path_a: Path, path_b: Path) -> Comparison:
    notes: list[str] = []
    (a, choices_a), (b, choices_b) = _best_method(path_a, notes), _best_method(path_b, notes)
    _check_comparable(a, b, path_a, path_b)
    games = [game for game in a.games if game in b.games]
    if not games:
        raise InputError(f"{path_a} and {path_b} have no game in common.")
    if others := sorted({*a.games, *b.games} - {*games}):
        notes.append(f"Only one side has a result on {', '.join(others)}, which is left out.")
    if a.source.kind != b.source.kind:
        notes.append(f"A's returns are from {a.source}, and B's from {b.source}.")
    old, new = a.run_scores(games), b.run_scores(games)
    # Taking the best of several is partly luck, so the interval must hold for every pair.
    difference = score_difference(old, new, ERROR_RATE / (choices_a * choices_b))
    if not (a.finished and b.finished):
        notes.append("Training has not finished, so there is no interval and no verdict yet.")
        difference = Interval(difference.value)
    elif difference.low is None:
        notes.append("These runs give no interval. Train more seeds, or more games.")
    probability = probability_of_improvement(old, new)
    return Comparison(a, b, games, difference, probability, list(dict.fromkeys(notes)))


def _best_method(path: Path, notes: list[str]) -> tuple[Method, int]:
    """Return the best method at `path`, and the number of methods that it was chosen from."""
    found = RunLoader([path])
    found.require_runs()
    best, *others = ranked([Method(name, runs) for (_, name), runs in found.methods.items()])
    notes += found.notes
    if unlike := next((each for each in others if each.finished and best.unlike(each)), None):
        raise InputError(
            f"{path}: holds results of different tasks, such as {best.name} and {unlike.name}. "
            "Name a folder that holds only the runs to compare, or use report to see them all."
        )
    if others:
        notes.append(
            f"{path} holds {pluralise(len(others) + 1, 'method')}. Its best, {best.name}, is "
            "compared, and the interval is widened to allow for that choice."
        )
    return best, len(others) + 1


def _check_comparable(a: Method, b: Method, path_a: Path, path_b: Path) -> None:
    if unlike := a.unlike(b):
        raise InputError(
            f"{path_a} was trained {unlike[0]} and {path_b} {unlike[1]}, so their scores are not "
            "comparable. Train both alike, as ./run.sh try does."
        )
    for untested, other, path in ((a, b, path_a), (b, a, path_b)):
        if untested.source.kind is SourceKind.TRAINING and other.has_test_returns:
            raise InputError(
                f"{path} has only training returns, which are not comparable with returns from "
                f"{other.source}. Roll out each of its runs: ./run.sh --rollout RUN --episodes 1000"
            )
