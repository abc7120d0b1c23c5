"""What git runs when a team pushes. Whatever is printed here, the pusher sees."""

import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evaluator.documents.errors import Failure, InputError
from evaluator.grader import admission, rounds, status
from evaluator.grader.admission import Update
from evaluator.grader.folder import GraderFolder
from evaluator.grader.queue import State, Team
from evaluator.grader.quota import format_time
from evaluator.grader.repository import TAG_PREFIX


def main(hook: str) -> int:
    """git runs a hook in the repository, and that alone says whose push this is."""
    repository, before = Path.cwd(), Path(hook).name == "pre-receive"
    folder = GraderFolder(repository.parents[1])
    updates = [Update(*os.fsdecode(line).rstrip("\n").split(" ")) for line in sys.stdin.buffer]
    try:
        with _the_organisers(), folder.transaction() as records:
            (team,) = [each for each in records.teams() if each.folder == repository.stem]
        (_before if before else _after)(folder, team, updates)
    except InputError as refusal:
        _say(f"{refusal}\nRefused. Nothing was pushed, and no quota was spent.")
        return 1
    except Exception:
        outcome = "Nothing was pushed, and no quota was spent." if before else "The push stands."
        _say(f"The grader has a fault of its own. Tell its organiser. {outcome}")
        with (folder.path / "hooks.log").open("a") as log:
            print(format_time(time.time()), repository.name, traceback.format_exc(), file=log)
        return 1
    return 0


def _before(folder: GraderFolder, team: Team, updates: list[Update]) -> None:
    repository = folder.repository(team)
    admission.check_refs(repository, updates)
    if not (tags := [update for update in updates if update.tag]):
        return
    with _the_organisers():
        settings = folder.settings()
    new = [admission.candidate(repository, tag, team, settings, os.getppid()) for tag in tags]
    with folder.transaction() as records:
        with _the_organisers():
            rounds.adopt(folder, records, settings)
        admission.settle(repository, records, team)
        for submission in new:
            admission.admit(records, submission, settings)


def _after(folder: GraderFolder, team: Team, updates: list[Update]) -> None:
    for update in updates:
        meant = update.ref.rpartition("/")[2].lower().startswith(TAG_PREFIX.rstrip("-"))
        if meant and not update.tag and update.new.strip("0"):
            _say(f"{update.ref} is not a submission, which is a tag that starts with {TAG_PREFIX}.")
    if not (tags := [update.tag for update in updates if update.tag]):
        return
    with _the_organisers():
        settings = folder.settings()
    repository, lines = folder.repository(team), []
    with folder.transaction() as records:
        admission.settle(repository, records, team)
        quota = status.publish(repository, records, team, settings)
        for each in (s for tag in tags for s in records.submissions(team=team.id, tag=tag)):
            ahead = records.waiting_before(each) if each.state is State.QUEUED else 0
            lines.append(f"{each.tag} is queued for {team.name}, with {ahead} ahead of it.")
            if each.debug:
                lines.append("aicrowd.json has debug: true, so it gets a short trial and no rank.")
    _say("\n".join([*lines, quota.describe(time.time())]))


@contextmanager
def _the_organisers() -> Iterator[None]:
    """Bad input here is not the team's to mend, and may speak of private games."""
    try:
        yield
    except InputError as error:
        raise Failure(str(error)) from None


def _say(text: str) -> None:
    safe = re.sub(r"[^\n]", lambda found: found[0] if found[0].isprintable() else "?", text)
    sys.stderr.buffer.write(safe.encode() + b"\n")
