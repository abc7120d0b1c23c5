"""What `try` prints: an idea's verdict, and the list of all ideas."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.table import Table

from evaluator.documents.text import format_duration, format_time, pluralise, printable
from evaluator.scoring.statistics import Interval
from procgen_kit.ideas.outcome import Outcome
from procgen_kit.ideas.record import IdeaFolder, IdeaRecord
from procgen_kit.notes import format_note
from procgen_kit.reports.tables import games_table, text_table


def idea_report(outcome: Outcome) -> Iterator[Table | str]:
    baseline, idea = outcome.sides.values()
    table = games_table("baseline", "idea", "difference")
    means = baseline.mean_score, idea.mean_score, outcome.difference.value
    for game, (old, new, difference) in [*outcome.games.items(), ("mean", means)]:
        table.add_row(game, f"{old:z.3f}", f"{new:z.3f}", f"{difference:+z.3f}")
    yield table
    yield f"Each score is from {pluralise(len(outcome.seeds), 'seed')}. Only the mean is tested.\n"
    for name, side in outcome.sides.items():
        _, training, rollout = side.cost
        yield (
            f"A run of the {name} took {format_duration(training)} to train and "
            f"{format_duration(rollout)} to roll out."
        )
    if outcome.had_same_hardware:
        ratio = idea.cost.training_seconds / baseline.cost.training_seconds
        yield f"The idea's training takes {ratio:.2f} times as long as the baseline's."
    yield from map(format_note, outcome.notes())
    yield f"\nVerdict: {outcome.difference.verdict}. {outcome.conclusion}"


def idea_json(folder: IdeaFolder, outcome: Outcome | None = None) -> dict[str, Any]:
    data = {"id": folder.path.name, **folder.record().model_dump(mode="json")}
    if outcome:
        data["games"] = {game: each._asdict() for game, each in outcome.games.items()}
        data["cost"] = {name: side.cost._asdict() for name, side in outcome.sides.items()}
        data["notes"] = list(outcome.notes())
    return data


def ideas_table(folders: Sequence[IdeaFolder]) -> Table:
    table = text_table("id", "tried", "verdict", "difference", "on", "commit", "change", "note")
    for folder in folders:
        record = folder.record()
        table.add_row(
            folder.path.name,
            format_time(record.started).partition(" ")[0],
            record.verdict,
            _difference_text(record),
            _rules_text(record),
            record.idea.short_commit or "-",
            printable("\n".join([*record.changes, f"against {record.baseline}"])),
            printable(record.note),
        )
    for column in table.columns[:-2]:
        column.no_wrap = True
    for column in table.columns[-2:]:
        column.overflow = "fold"
    return table


def _difference_text(record: IdeaRecord) -> str:
    if record.difference is None:
        return "-"
    return f"{Interval(record.difference, record.low, record.high):+.3f}"


def _rules_text(record: IdeaRecord) -> str:
    rules = record.rules
    parts = [pluralise(len(rules.games), "game"), f"{rules.steps:,} steps"]
    lines = [", ".join(parts)]
    if record.seeds:
        last = rules.first_seed + record.seeds - 1
        lines.append(f"seeds {rules.first_seed} to {last}" if record.seeds > 1 else f"seed {last}")
    if rules.training_levels:
        lines.append(f"{rules.training_levels:,} levels")
    if rules.distribution_mode != "easy":
        lines.append(f"{rules.distribution_mode} mode")
    return ", ".join(lines)
