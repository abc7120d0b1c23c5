"""Text and tables for the live progress of judging, and for an evaluation's final report."""

from collections.abc import Iterator, Mapping, Sequence

from rich.table import Table

from evaluator.documents.text import format_duration
from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.results import GameResult, Verdict
from evaluator.judging.summary import EvaluationSummary
from evaluator.rules.published import published_label
from evaluator.rules.rules import Rules
from evaluator.scoring.statistics import EPISODE_ERROR, Estimate
from procgen_kit.notes import format_note, read_notes
from procgen_kit.reports.tables import games_table
from procgen_kit.runs.folder import NOTES_FILE

_MAX_TRAINING_NOTES = 10
_MAX_LIVE_ROWS = 16


def describe_rules(rules: Rules) -> str:
    if not rules.time_limits:
        return (
            f"{rules.track} track: {rules.steps:,} steps of training, then {rules.episodes:,} "
            "episodes, with no time limits"
        )
    return (
        f"{rules.track} track, on a {rules.instance.name}: {rules.steps:,} steps or "
        f"{format_duration(rules.train_time)} of training, then {rules.episodes:,} episodes in "
        f"{format_duration(rules.rollout_time)}"
    )


class LiveTable:
    """A table of the phase and progress of each run of `seeds`, read from evaluations' folders."""

    def __init__(self, folders: Mapping[str, EvaluationFolder], seeds: Sequence[int]) -> None:
        """The folders have the same rules. A folder's key is put in front of its runs' names."""
        plan = next(iter(folders.values())).record().plan
        self._rules = plan.rules
        self._runs = {
            f"{name} {_label(*pair, plan.rules)}".strip(): (folder, pair)
            for pair in plan.pairs
            for name, folder in folders.items()
            if pair[1] in seeds
        }
        self._results: dict[str, GameResult] = {}

    def newly_finished(self) -> Iterator[str]:
        for label, (folder, pair) in self._runs.items():
            if label not in self._results and (result := folder.result(*pair)):
                self._results[label] = result
                yield f"{label}: {result.verdict}"

    def render(self) -> tuple[Table, str]:
        """Return the table, and a one-line status for output that is not a terminal."""
        table = games_table("phase", "progress", "time", "memory")
        rules, shows_all = self._rules, len(self._runs) <= _MAX_LIVE_ROWS
        running = []
        for label, (folder, pair) in self._runs.items():
            result = self._results.get(label)
            if not result and (progress := folder.progress(*pair)):
                done = f"{progress['steps']:,}/{rules.steps:,} steps"
                if progress["phase"] == "rollout":
                    done = f"{progress['episodes']:,}/{rules.episodes:,} episodes"
                phase, elapsed = progress["phase"], format_duration(progress["seconds"])
                table.add_row(label, phase, done, elapsed, f"{progress['memory_gib']:.1f} GiB")
                running.append(f"{label}: {phase}, {done}")
            elif shows_all and result:
                table.add_row(label, result.verdict, _return_and_score(result)[1])
            elif shows_all:
                table.add_row(label, "waiting")
        judged = f"{len(self._results)}/{len(self._runs)} judged"
        if not running and len(self._results) < len(self._runs):
            judged += ". Starting, or waiting for CPUs that another evaluation holds"
        table.caption = judged
        return table, " | ".join([judged, *running])


def training_notes(folder: EvaluationFolder) -> list[str]:
    """Return the notes that the kit recorded in training, which can explain a score."""
    files = sorted(folder.path.glob(f"games/*/outputs/*/*/{NOTES_FILE}"))
    notes = (text for file in files if file.is_file() for text in read_notes(file))
    return list(dict.fromkeys(notes))[:_MAX_TRAINING_NOTES]


def evaluation_report(summary: EvaluationSummary) -> Iterator[Table | str]:
    rules = summary.rules
    usage_columns = ("steps", "training", "stopped by", "rollout", "peak GiB")
    table = games_table("return", "score", "PPO", *usage_columns, "verdict")
    for pair, result in summary.results.items():
        published, training = summary.published_score(result), result.training
        table.add_row(
            _label(*pair, rules),
            *_return_and_score(result),
            "-" if published is None else f"{published:.3f}",
            f"{training.steps:,}",
            format_duration(training.seconds),
            result.stopped_by or "-",
            format_duration(result.rollout.seconds),
            f"{max(training.peak_memory_gib, result.rollout.peak_memory_gib):.1f}",
            result.verdict,
        )
    yield table
    yield EPISODE_ERROR
    yield f"PPO is published PPO's {published_label(rules.track)} after as many steps, if known.\n"
    for pair, result in summary.results.items():
        if result.detail:
            yield f"{_label(*pair, rules)}, {result.verdict}: {result.detail}"
            yield from (f"    {line}" for line in result.log_tail)
    yield from map(format_note, summary.notes())
    yield from _overall(summary)


def _overall(summary: EvaluationSummary) -> Iterator[str]:
    if not (overall := summary.overall()):
        games = ", ".join(_label(*pair, summary.rules) for pair in summary.missing)
        yield f"\nNo overall score: run the same command again to judge {games}."
        return
    departures = summary.rules.departures()
    label = "" if overall["mean"].low is None else " (95% interval over training runs)"
    yield (
        f"\n{'Scaled-down score' if departures else 'Score'}: mean {overall['mean']:.3f}{label}, "
        f"interquartile mean {overall['interquartile_mean']:.3f}"
    )
    if departures:
        yield f"Not the competition's rules: {'; '.join(departures)}."


def _label(game: str, seed: int, rules: Rules) -> str:
    return game if rules.seed_range == range(1) else f"{game}/{seed}"


def _return_and_score(result: GameResult) -> tuple[str, str]:
    if result.verdict is Verdict.EVALUATOR_FAULT:
        return "-", "-"
    returns = Estimate.of(result.counted_returns)
    return f"{returns:.2f}", f"{returns.scored(result.score_range).mean:.3f}"
