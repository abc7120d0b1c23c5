"""The tables that `score` prints: each game's rollout score, and the mean over games."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.table import Table

from evaluator.documents.errors import InputError
from evaluator.rules.ranges import GAMES
from evaluator.scoring.estimates import Estimate
from procgen_kit.reports.tables import games_table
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


def score_tables(rollouts: Iterable[Rollout]) -> Iterator[Table | str]:
    """Yield a title, a table with one rollout per game, and footnotes for each experiment."""
    by_experiment: dict[str, list[Rollout]] = defaultdict(list)
    for rollout in rollouts:
        name = f"{rollout.experiment}, trained on {rollout.trained_on.levels}"
        by_experiment[name].append(rollout)
    for name, group in sorted(by_experiment.items()):
        chosen = dict(sorted(choose_rollouts(group).items()))
        yield name
        yield _table(chosen)
        for game, rollout in chosen.items():
            yield from (f"{game} is not the rules' score: {each}." for each in rollout.caveats)
        if left_out := len(group) - len(chosen):
            yield f"One rollout per game is shown, with {left_out} more left out."


def _table(rollouts: dict[str, Rollout]) -> Table:
    table = games_table("trained steps", "episodes", "return", "score")
    for game, each in rollouts.items():
        steps, episodes = f"{each.trained_steps:,}", f"{len(each.returns):,}"
        table.add_row(game, steps, episodes, f"{each.mean_return:.2f}", f"{each.score:.3f}")
    mean = Estimate.mean_of([each.score for each in rollouts.values()])
    table.add_row(f"mean ({len(rollouts)} of {len(GAMES)})", "", "", "", f"{mean:.3f}")
    return table
