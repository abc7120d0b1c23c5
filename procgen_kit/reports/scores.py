"""The tables that `score` prints: each game's score, their mean, and each level's return."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean

from rich.table import Table

from evaluator.documents.errors import InputError
from evaluator.rules.ranges import GAMES
from evaluator.scoring.estimates import Estimate
from procgen_kit.reports.tables import games_table, text_table
from procgen_kit.runs.rollouts import ROLLOUT, Rollout, choose_rollouts


def find_rollouts(paths: Iterable[Path]) -> list[Rollout]:
    """Read the rollout files in `paths`. Folders are searched recursively."""
    files: dict[Path, Path] = {}
    for path in paths:
        found = list(filter(ROLLOUT.claims, path.rglob("*.json"))) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path}: no rollout here. Make one with ./run.sh --rollout.")
        files |= {file.resolve(): file for file in found}
    return [Rollout.read(file) for file in files.values()]


def score_tables(rollouts: Iterable[Rollout], by_level: bool = False) -> Iterator[Table | str]:
    """Yield a title, a table with one rollout per game, and footnotes for each experiment."""
    by_title: dict[str, list[Rollout]] = defaultdict(list)
    for rollout in rollouts:
        by_title[_title(rollout)].append(rollout)
    for title, group in sorted(by_title.items()):
        chosen = dict(sorted(choose_rollouts(group).items()))
        yield title
        yield _table(chosen)
        for game, rollout in chosen.items():
            yield from (f"{game} is not the rules' score: {each}." for each in rollout.caveats)
        if left_out := len(group) - len(chosen):
            yield f"One rollout per game is shown, with {left_out} more left out."
        if by_level:
            yield from _level_tables(chosen)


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


def on_training_levels(rollout: Rollout) -> bool:
    """Return whether the agent trained on a limited set of levels, and played just those."""
    trained, played = rollout.trained_on, rollout.game
    same = (trained.num_levels, trained.start_level) == (played.num_levels, played.start_level)
    return same and trained.num_levels > 0


def _title(rollout: Rollout) -> str:
    """Name a rollout's table, so that no mean mixes modes, sets of levels or transfer results."""
    trained, played = rollout.trained_on.distribution_mode, rollout.game.distribution_mode
    title = f"{rollout.experiment}, trained on {rollout.trained_on.levels}"
    if rollout.trained_on.env_name != rollout.game.env_name:
        title += f" of {rollout.trained_on.env_name}"
    if (trained, played) != ("easy", "easy"):
        title += f" in {trained} mode"
    if played != trained:
        title += f", played in {played} mode"
    if on_training_levels(rollout):
        title += ", played on the training levels"
    elif rollout.game.num_levels or rollout.game.start_level:
        title += f", played on {rollout.game.levels}"
    return title


def _level_tables(rollouts: dict[str, Rollout]) -> Iterator[Table | str]:
    for game, rollout in rollouts.items():
        if rollout.level_seeds:
            yield f"\n{game}, by level"
            yield level_table(rollout)
        else:
            yield f"\n{game}'s rollout has no levels stored. Roll out again, outside the judge."


def _table(rollouts: dict[str, Rollout]) -> Table:
    table = games_table("trained steps", "episodes", "return", "score")
    for game, each in rollouts.items():
        steps, episodes = f"{each.trained_steps:,}", f"{len(each.returns):,}"
        table.add_row(game, steps, episodes, f"{each.mean_return:.2f}", f"{each.score:.3f}")
    mean = Estimate.mean_of([each.score for each in rollouts.values()])
    table.add_row(f"mean ({len(rollouts)} of {len(GAMES)})", "", "", "", f"{mean:.3f}")
    return table
