"""What `compare` prints."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.table import Table

from evaluator.documents.text import pluralise, printable
from procgen_kit.notes import format_note
from procgen_kit.reports.tables import games_table
from procgen_kit.results.comparison import Comparison


def comparison_report(comparison: Comparison, paths: tuple[Path, Path]) -> Iterator[Table | str]:
    a, b, difference = comparison.a, comparison.b, comparison.difference
    for letter, method, path in zip("AB", (a, b), paths, strict=True):
        yield printable(f"{letter}: {method.name}, in {path}, with returns from {method.source}")
    table = games_table("runs of A", "runs of B", "A", "B", "B - A")
    for game, row in _by_game(comparison).items():
        counts = (str(len(method.games[game])) for method in (a, b))
        table.add_row(
            game, *counts, f"{row['a']:z.3f}", f"{row['b']:z.3f}", f"{row['difference']:+z.3f}"
        )
    yield table
    yield from map(format_note, comparison.notes)
    label = "" if difference.low is None else " (95% interval over training runs)"
    games = pluralise(len(comparison.games), "game")
    yield f"\nMean score over {games}, B - A: {difference:+.3f}{label}"
    yield f"A run of B beat a run of A {comparison.probability_of_improvement:.0%} of the time."
    if difference.verdict == "undecided":
        yield "Verdict: undecided. These runs do not show that either is better."
    else:
        yield f"Verdict: {difference.verdict}. B is {difference.verdict} than A."


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    value, low, high = comparison.difference
    return {
        "a": comparison.a.name,
        "b": comparison.b.name,
        "verdict": comparison.difference.verdict,
        "difference": value,
        "low": low,
        "high": high,
        "probability_of_improvement": comparison.probability_of_improvement,
        "games": _by_game(comparison),
        "notes": comparison.notes,
    }


def _by_game(comparison: Comparison) -> dict[str, dict[str, float]]:
    means = {
        g: [fmean(m.scores(g)) for m in (comparison.a, comparison.b)] for g in comparison.games
    }
    return {game: {"a": a, "b": b, "difference": b - a} for game, (a, b) in means.items()}
