"""Text and tables for an evaluation's live progress, its final report, and comparisons."""

from collections.abc import Iterator

from rich.table import Table

from evaluator.documents.text import format_duration
from evaluator.judging.folder import EvaluationFolder, EvaluationPlan
from evaluator.judging.results import GameResult, Verdict
from evaluator.judging.summary import EvaluationComparison, EvaluationSummary
from evaluator.rules.rules import Rules
from evaluator.scoring.aggregates import Interval
from evaluator.scoring.estimates import Estimate
from procgen_kit.reports.tables import games_table


def describe_rules(rules: Rules) -> str:
    return (
        f"{rules.track} track, on a {rules.instance.name}: {rules.steps:,} steps or "
        f"{format_duration(rules.train_time)} of training, then {rules.episodes:,} episodes in "
        f"{format_duration(rules.rollout_time)}"
    )


class LiveTable:
    """A table of each run's phase and progress, read from the evaluation folder."""

    def __init__(self, folder: EvaluationFolder, plan: EvaluationPlan) -> None:
        self._folder, self._plan = folder, plan
        self._results: dict[tuple[str, int], GameResult] = {}

    def newly_finished(self) -> Iterator[str]:
        for pair in self._plan.pairs:
            if pair not in self._results and (result := self._folder.result(*pair)):
                self._results[pair] = result
                yield f"{_label(*pair, self._plan.rules)}: {result.verdict}"

    def render(self) -> tuple[Table, str]:
        """Return the table, and a one-line status for output that is not a terminal."""
        table = games_table("phase", "progress", "time", "memory")
        rules = self._plan.rules
        running = []
        for pair in self._plan.pairs:
            label, result = _label(*pair, rules), self._results.get(pair)
            if result:
                table.add_row(label, result.verdict, _return_and_score(result)[1])
            elif progress := self._folder.progress(*pair):
                done = f"{progress['steps']:,}/{rules.steps:,} steps"
                if progress["phase"] == "rollout":
                    done = f"{progress['episodes']:,}/{rules.episodes:,} episodes"
                phase, elapsed = progress["phase"], format_duration(progress["seconds"])
                table.add_row(label, phase, done, elapsed, f"{progress['memory_gib']:.1f} GiB")
                running.append(f"{label}: {phase}, {done}")
            else:
                table.add_row(label, "waiting")
        return table, " | ".join([f"{len(self._results)}/{len(self._plan.pairs)} judged", *running])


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
    yield "The PPO column is published PPO's score after the same number of steps, if available.\n"
    for pair, result in summary.results.items():
        if result.detail:
            yield f"{_label(*pair, rules)}, {result.verdict}: {result.detail}"
            yield from (f"    {line}" for line in result.log_tail)
    yield from (f"Note: {note}" for note in summary.notes())
    yield from _overall(summary)


def _overall(summary: EvaluationSummary) -> Iterator[str]:
    if not (overall := summary.overall()):
        games = ", ".join(_label(*pair, summary.rules) for pair in summary.missing)
        yield f"\nNo overall score: run the same command again to judge {games}."
        return
    departures = summary.rules.departures()
    yield (
        f"\n{'Scaled-down score' if departures else 'Score'}: mean {overall['mean']:.3f}, "
        f"interquartile mean {overall['interquartile_mean']:.3f}{_interval_label(overall['mean'])}"
    )
    if departures:
        yield f"Not the competition's rules: {'; '.join(departures)}."


def comparison_report(
    first: EvaluationSummary, second: EvaluationSummary, comparison: EvaluationComparison
) -> Iterator[Table | str]:
    for letter, summary in (("A", first), ("B", second)):
        commit = summary.record.commit
        # Shorten the 40-character hash, and keep any text after it.
        version = f" at commit {commit[:10]}{commit[40:]}" if commit else ""
        yield f"{letter}: {summary.record.title}{version}, in {summary.folder.path}"
    table = games_table(f"A: {first.record.title}", f"B: {second.record.title}", "B - A")
    for game, (a, b) in comparison.games.items():
        table.add_row(game, f"{a:.3f}", f"{b:.3f}", f"{b.minus(a):.3f}")
    yield table
    yield from (f"Note: {note}" for note in comparison.notes)
    yield f"\nMean score, B - A: {comparison.difference:.3f}"
    yield (
        f"Probability that B is better on a game: {comparison.probability:.2f}"
        f"{_interval_label(comparison.difference)}"
    )


def _interval_label(interval: Interval) -> str:
    return " (95% intervals)" if interval.known else ""


def _label(game: str, seed: int, rules: Rules) -> str:
    return game if rules.seeds == 1 else f"{game}/{seed}"


def _return_and_score(result: GameResult) -> tuple[str, str]:
    if result.verdict is Verdict.EVALUATOR_FAULT:
        return "-", "-"
    returns = Estimate.of(result.counted_returns)
    return f"{returns:.2f}", f"{returns.scored(result.score_range).mean:.3f}"
