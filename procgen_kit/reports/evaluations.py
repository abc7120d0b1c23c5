"""An evaluation in words and tables: under way, finished, or beside another."""

from collections.abc import Iterator

from rich.table import Table

from evaluator.judging.folder import EvaluationFolder, EvaluationPlan
from evaluator.judging.results import GameResult, Verdict
from evaluator.judging.summary import EvaluationComparison, EvaluationSummary
from evaluator.rules.rules import Rules
from evaluator.scoring.estimates import Estimate
from procgen_kit.reports.tables import format_duration, games_table


def describe_rules(rules: Rules) -> str:
    return (
        f"{rules.track} track, on a {rules.instance.name}: {rules.steps:,} steps or "
        f"{format_duration(rules.train_time)} of training, then {rules.episodes:,} episodes in "
        f"{format_duration(rules.rollout_time)}"
    )


class LiveTable:
    """Each game's phase and progress, read from the evaluation's folder."""

    def __init__(self, folder: EvaluationFolder, plan: EvaluationPlan) -> None:
        self._folder, self._plan = folder, plan
        self._results: dict[tuple[str, int], GameResult] = {}

    def newly_finished(self) -> Iterator[str]:
        for pair in self._plan.pairs:
            if pair not in self._results and (result := self._folder.result(*pair)):
                self._results[pair] = result
                yield f"{_label(*pair, self._plan.rules)}: {result.verdict}"

    def render(self) -> tuple[Table, str]:
        """The table, and one line on the games that are under way."""
        table, rules, running = (
            games_table("phase", "progress", "time", "memory"),
            self._plan.rules,
            [],
        )
        for pair in self._plan.pairs:
            label, result = _label(*pair, rules), self._results.get(pair)
            if result:
                table.add_row(label, result.verdict, _estimates(result)[1])
            elif now := self._folder.progress(*pair):
                done = f"{now['steps']:,}/{rules.steps:,} steps"
                if now["phase"] == "rollout":
                    done = f"{now['episodes']:,}/{rules.episodes:,} episodes"
                memory = f"{now['memory_gib']:.1f} GiB"
                table.add_row(label, now["phase"], done, format_duration(now["seconds"]), memory)
                running.append(f"{label}: {now['phase']}, {done}")
            else:
                table.add_row(label, "waiting")
        return table, " | ".join([f"{len(self._results)}/{len(self._plan.pairs)} judged", *running])


def evaluation_report(summary: EvaluationSummary) -> Iterator[Table | str]:
    rules = summary.rules
    table = games_table(
        *("return", "score", "PPO", "steps", "training", "stopped by", "rollout", "GiB", "verdict")
    )
    for pair, result in summary.results.items():
        published, training = summary.published_score(result), result.training
        table.add_row(
            _label(*pair, rules),
            *_estimates(result),
            "-" if published is None else f"{published:.3f}",
            f"{training.steps:,}",
            format_duration(training.seconds),
            result.stopped_by or "-",
            format_duration(result.rollout.seconds),
            f"{max(training.peak_memory_gib, result.rollout.peak_memory_gib):.1f}",
            result.verdict,
        )
    yield table
    yield "PPO is the published baseline's score at the same step, where there is one.\n"
    for pair, result in summary.results.items():
        if result.detail:
            yield f"{_label(*pair, rules)}, {result.verdict}: {result.detail}"
            yield from (f"    {line}" for line in result.log_tail)
    yield from (f"Note: {note}" for note in summary.notes())
    yield from _overall(summary)


def _overall(summary: EvaluationSummary) -> Iterator[str]:
    if not (overall := summary.overall()):
        games = ", ".join(_label(*pair, summary.rules) for pair in summary.missing)
        yield f"\nNo overall score: run the same command again, to judge {games}."
        return
    departures = summary.rules.departures()
    yield (
        f"\n{'Scaled-down score' if departures else 'Score'}: mean {overall['mean']:.3f}, "
        f"interquartile mean {overall['interquartile_mean']:.3f} (95% intervals)"
    )
    if departures:
        yield f"Not the competition's rules: {'; '.join(departures)}."


def comparison_report(comparison: EvaluationComparison) -> Iterator[Table | str]:
    table = games_table("A", "B", "B - A")
    for game, (a, b) in comparison.games.items():
        table.add_row(game, f"{a:.3f}", f"{b:.3f}", f"{b.less(a):.3f}")
    yield table
    yield from (f"Note: {note}" for note in comparison.notes)
    yield f"\nMean score, B - A: {comparison.difference:.3f}"
    yield f"Probability that B is better on a game: {comparison.probability:.2f} (95% intervals)"


def _label(game: str, seed: int, rules: Rules) -> str:
    return game if rules.seeds == 1 else f"{game}/{seed}"


def _estimates(result: GameResult) -> tuple[str, str]:
    """The return and the score."""
    if result.verdict is Verdict.EVALUATOR_FAULT:
        return "-", "-"
    returns = Estimate.of(result.counted_returns)
    return f"{returns:.2f}", f"{returns.scored(result.score_range).mean:.3f}"
