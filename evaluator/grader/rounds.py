"""A round's contest is recorded before it takes a submission, and is fixed once one is judged."""

from pathlib import Path

from evaluator.documents.errors import InputError
from evaluator.grader.folder import GraderFolder
from evaluator.grader.queue import Queue, State
from evaluator.grader.settings import GraderSettings


def adopt(folder: GraderFolder, records: Queue, settings: GraderSettings) -> None:
    """Make `settings` the current round's, unless that would put its scores in doubt."""
    path, contests = folder.rules_file, records.contests()
    used = [each.round for each in records.submissions()]
    if settings.round < max(used, default=0):
        raise InputError(f"{path}: round is {settings.round}, which is over. Use {max(used)}.")
    ranked = records.submissions(round=settings.round, debug=False)
    begun = any(each.tracks or each.state is State.RUNNING for each in ranked)
    if begun and (changed := settings.differences(contests[settings.round])):
        raise InputError(
            f"{path}: {', '.join(changed)} changed, and round {settings.round} is being judged by "
            "the old rules. Put that back, or raise `round` to start a new one."
        )
    for name, game in settings.private_games.items():
        packages = [folder.path / (game.engine or "") / each for each in ("procgen", "gym3")]
        if game.engine and not all(map(Path.is_dir, packages)):
            raise InputError(
                f"{path}: private_games.{name}.engine is {game.engine!r}. Name a folder that "
                "holds your `procgen` package and `gym3`."
            )
    records.save_contest(settings.round, settings.contest)
