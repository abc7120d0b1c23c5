"""The tables that `score` prints: each game's score, their mean, and each level's return."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from rich.table import Table

from evaluator.documents.text import printable
from evaluator.games.settings import GameSettings
from evaluator.rules.ranges import GAMES, ScoreRange
from evaluator.scoring.statistics import EPISODE_ERROR, Estimate, mean_score
from procgen_kit.notes import format_note
from procgen_kit.reports.tables import games_table, text_table
from procgen_kit.results.measurements import Measurement, SourceKind
from procgen_kit.results.methods import Method
from procgen_kit.results.run import game_options
from procgen_kit.results.run_loader import RunLoader
from procgen_kit.runs.rollouts import Rollout


class _GameRuns(NamedTuple):
    score_range: ScoreRange
    measurements: list[Measurement]
    """One for each training run."""

    @property
    def mean_return(self) -> Estimate:
        """Its standard error is over the runs, or over the episodes of an only run."""
        first, *others = self.measurements
        return Estimate.of([each.mean for each in self.measurements] if others else first.returns)


def score_tables(found: RunLoader, by_level: bool = False) -> Iterator[Table | str]:
    """Yield a table for each method, and then for the rollouts that measured something else."""
    shown = set()
    for (_, name), runs in found.methods.items():
        method = Method(name, runs)
        shown |= {_title(name, r.rollout) for run in runs for r in run.finals if r.rollout}
        games = {
            game: _GameRuns(own[0].settings.score_range, [run.finals[0] for run in own])
            for game, own in method.games.items()
        }
        yield printable(_training_title(name, runs[0].settings))
        yield from _table_and_footnotes(games, by_level, _source_note(method))
    by_title: dict[str, list[Rollout]] = defaultdict(list)
    for name, rollout in found.other_rollouts:
        by_title[_title(name, rollout)].append(rollout)
    repeats = sum(len(by_title.pop(title, ())) for title in shown)
    for title, group in sorted(by_title.items()):
        yield printable(title)
        yield from _rollout_tables(group, by_level)
    if repeats:
        yield f"One rollout per run is shown, with {repeats} more left out."
    yield from map(format_note, found.notes)


def level_table(rollout: Rollout) -> Table:
    """Return a row for each level played, worst first. It has no rows if no levels were stored."""
    episodes: dict[int, list[int]] = defaultdict(list)
    for episode, level in enumerate(rollout.level_seeds):
        episodes[level].append(episode)
    returns = {level: fmean(rollout.returns[i] for i in each) for level, each in episodes.items()}
    table = text_table()
    for heading in ("level", "episodes", "mean return", "mean length"):
        table.add_column(heading, justify="right")
    for level in sorted(episodes, key=lambda level: (returns[level], level)):
        length = fmean(rollout.lengths[i] for i in episodes[level])
        count = len(episodes[level])
        table.add_row(str(level), f"{count:,}", f"{returns[level]:.2f}", f"{length:.1f}")
    return table


def _source_note(method: Method) -> str:
    note = f"The returns are from {method.source}."
    if method.source.kind is SourceKind.TRAINING:
        note += " They are not the rules' score, which needs a rollout."
    return note if method.finished else f"{note} Training has not finished."


def _rollout_tables(rollouts: list[Rollout], by_level: bool) -> Iterator[Table | str]:
    """Nothing says whether these rollouts are seeds of one method, so each game shows just one."""
    worst_first = sorted(rollouts, key=lambda each: Measurement.of_rollout(each).preference)
    chosen = dict(sorted({each.game.env_name: each for each in worst_first}.items()))
    notes = [f"{g} is not the rules' score: {c}." for g, r in chosen.items() for c in r.caveats]
    if left_out := len(rollouts) - len(chosen):
        notes.append(f"One rollout per game is shown, with {left_out} more left out.")
    games = {
        game: _GameRuns(each.game.score_range, [Measurement.of_rollout(each)])
        for game, each in chosen.items()
    }
    yield from _table_and_footnotes(games, by_level, *notes)


def _training_title(name: str, trained: GameSettings, of_game: str = "") -> str:
    mode = "" if trained.distribution_mode == "easy" else f" in {trained.distribution_mode} mode"
    return f"{name}, trained on {trained.levels}{of_game}{mode}"


def _title(name: str, rollout: Rollout) -> str:
    """Name a rollout's table, so that no mean mixes budgets, modes, levels or transfer results."""
    trained, played = rollout.trained_on, rollout.game
    of_game = f" of {trained.env_name}" if trained.env_name != played.env_name else ""
    title = _training_title(name, trained, of_game)
    title += f" for about {float(f'{rollout.trained_steps:.1e}'):,.0f} steps"
    if played.distribution_mode != trained.distribution_mode:
        title += f", played in {played.distribution_mode} mode"
    if rollout.on_training_levels:
        title += ", played on the training levels"
    elif played.num_levels or played.start_level:
        title += f", played on {played.levels}"
    return f"{title}, with {options}" if (options := game_options(played)) else title


def _table_and_footnotes(
    games: dict[str, _GameRuns], by_level: bool, *notes: str
) -> Iterator[Table | str]:
    table = games_table("trained steps", "episodes", "return", "score", "runs")
    scores = {}
    for game, runs in games.items():
        scores[game] = [runs.score_range.score(each.mean) for each in runs.measurements]
        steps = round(fmean(each.steps for each in runs.measurements))
        # Tests and training store only their mean.
        known = any(each.rollout or len(each.returns) > 1 for each in runs.measurements)
        episodes = f"{sum(len(each.returns) for each in runs.measurements):,}" if known else "-"
        figures = f"{runs.mean_return:.2f}", f"{runs.mean_return.scored(runs.score_range):.3f}"
        table.add_row(game, f"{steps:,}", episodes, *figures, str(len(runs.measurements)))
    mean = mean_score(scores)
    table.add_row(f"mean ({len(games)} of {len(GAMES)})", "", "", "", f"{mean:.3f}")
    yield table
    with_errors = [len(r.measurements) for r in games.values() if r.mean_return.error is not None]
    if 1 in with_errors:
        yield f"With one run, {EPISODE_ERROR}"
    if any(count > 1 for count in with_errors):
        yield "With several runs, ± is the standard error over runs."
    if mean.low is not None:
        yield "The mean's interval is a 95% interval over training runs."
    yield from notes
    if by_level:
        yield from _level_tables(games)
    yield ""


def _level_tables(games: dict[str, _GameRuns]) -> Iterator[Table | str]:
    for game, runs in games.items():
        for number, each in enumerate(runs.measurements, 1):
            name = f"{game}, run {number}" if len(runs.measurements) > 1 else game
            if each.rollout and each.rollout.level_seeds:
                yield f"\n{name}, by level"
                yield level_table(each.rollout)
            else:
                yield f"\n{name} has no rollout with levels stored. Roll out, outside the judge."
