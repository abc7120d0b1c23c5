"""The git hooks that validate a team's push and queue its tags. The team sees their output.

git creates a tag only after the pre-receive hook accepts it, and may fail or be killed in between.
So an accepted tag is first saved as `ARRIVING`, and `resolve_arrivals` later checks that it exists.
"""

import os
import shlex
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from evaluator.documents.errors import Failure, InputError
from evaluator.documents.text import format_time, is_printable, printable
from evaluator.grader import status
from evaluator.grader.database import Database, State, Submission, Team
from evaluator.grader.folder import GraderFolder
from evaluator.grader.repository import MAX_REPOSITORY_GB, TAG_PREFIX, Commit, Repository
from evaluator.grader.settings import GraderSettings
from evaluator.grader.status import quota_of, round_dates, why_closed
from evaluator.grader.team_requests import REQUEST_PREFIXES, apply_request
from evaluator.grader.turns import count_ahead
from evaluator.limits.files import measure_files

_TAGS = "refs/tags/"
_PUSHABLE_REFS = ("refs/heads/", _TAGS, "refs/notes/")
_SMALL_PUSH_BYTES = 100_000
_MAX_TAGS_PER_PUSH = 50
_NOTHING_PUSHED = "Nothing was pushed, and no quota was spent."
REFUSAL_FILE_VARIABLE = "PROCGEN_KIT_REFUSAL_FILE"
"""For the grader's own pushes: the file in which a refusal, unlike an error, is recorded."""


class Update(NamedTuple):
    """One ref update, as git passes it to a hook. An all-zero id means "no object"."""

    old: str
    new: str
    ref: str

    @property
    def tag(self) -> str | None:
        """The tag's name if this ref is a submission tag, otherwise None."""
        return self.ref.removeprefix(_TAGS) if self.ref.startswith(_TAGS + TAG_PREFIX) else None

    @property
    def request(self) -> str | None:
        """The tag's name if this ref cancels or chooses a submission, otherwise None."""
        name = self.ref.removeprefix(_TAGS)
        return name if name.startswith(REQUEST_PREFIXES) else None

    @property
    def deleted(self) -> bool:
        return not self.new.strip("0")


def main(hook: str) -> int:
    """Run a hook. The team is identified only by the repository in which git runs the hook."""
    repository = Path.cwd()
    is_pre_receive = Path(hook).name == "pre-receive"
    folder = GraderFolder(repository.parents[1])
    updates = [Update(*os.fsdecode(line).rstrip("\n").split(" ")) for line in sys.stdin.buffer]
    try:
        with _as_internal_error(), folder.transaction() as records:
            (team,) = [team for team in records.teams() if team.folder == repository.stem]
        (_pre_receive if is_pre_receive else _post_receive)(folder, team, updates)
    except InputError as refusal:
        _tell_team(f"{refusal}\nRefused. {_NOTHING_PUSHED}")
        if file := os.environ.get(REFUSAL_FILE_VARIABLE):
            with Path(file).open("x", errors="backslashreplace") as record:
                record.write(str(refusal))
        return 1
    except Exception as error:
        cause = str(error) if type(error) is Failure else traceback.format_exc()
        outcome = _NOTHING_PUSHED if is_pre_receive else "The push was kept."
        problem = "The grader had an internal error, or has one in its settings."
        _tell_team(f"{problem} Tell the organiser. {outcome}")
        with suppress(OSError), (folder.path / "hooks.log").open("a") as log:
            print(format_time(time.time()), repository.name, cause, file=log)
            folder.protect()
        return 1
    return 0


def _pre_receive(folder: GraderFolder, team: Team, updates: list[Update]) -> None:
    repository = folder.repository(team)
    _check_refs(repository, updates)
    _check_size(repository, updates)
    tags = [update for update in updates if update.tag]
    requests = sorted((u for u in updates if u.request), key=lambda update: not update.deleted)
    if not (tags or requests):
        return
    with _as_internal_error():
        settings = folder.settings()
    if len(tags) + len(requests) > _MAX_TAGS_PER_PUSH:  # Checking a tag can take a second.
        raise InputError(
            f"this push has over {_MAX_TAGS_PER_PUSH} tags for the grader. Push fewer."
        )
    new = [_checked_submission(repository, tag, team, settings) for tag in tags]
    # git lets no ref change during this hook, so the post-receive hook publishes the status.
    with folder.transaction() as records:
        with _as_internal_error():
            folder.save_round(records, settings)
        resolve_arrivals(repository, records, team)
        replies = [
            apply_request(records, team, str(update.request), update.deleted, settings)
            for update in requests
        ]
        for submission in new:
            _admit(records, submission, settings)
    for reply in filter(None, replies):
        _tell_team(reply)


def _post_receive(folder: GraderFolder, team: Team, updates: list[Update]) -> None:
    for update in updates:
        name = update.ref.rpartition("/")[2]
        looks_like_submission = name.lower().startswith(TAG_PREFIX.rstrip("-"))
        if looks_like_submission and not (update.tag or update.request or update.deleted):
            _tell_team(f"{update.ref} is not a submission. Push a tag named {TAG_PREFIX}NAME.")
    tags = [update.tag for update in updates if update.tag]
    if not (tags or any(update.request for update in updates)):
        return
    with _as_internal_error():
        settings = folder.settings()
    repository = folder.repository(team)
    lines = []
    with folder.transaction() as records:
        resolve_arrivals(repository, records, team)
        published = status.publish(repository, records, team, settings)
        for new in (s for tag in tags for s in records.submissions(team=team.id, tag=tag)):
            ahead = count_ahead(records, new)
            lines.append(f"{new.tag} is queued for {team.name}, with {ahead} ahead of it.")
            lines += [f"Note: {note}" for note in Commit(repository, new.commit_sha).notes()]
            if new.debug:
                lines.append("aicrowd.json has debug: true, so it gets a short run and no rank.")
    _tell_team("\n".join([*lines, status.describe_quota(published, time.time())]))


def _check_refs(repository: Repository, updates: Sequence[Update]) -> None:
    for update in updates:
        if not update.ref.startswith(_PUSHABLE_REFS):
            raise InputError(f"{update.ref}: only branches, tags and notes can be pushed here.")
        # Look the tag up in the repository: the client supplies `old`, so it is not trusted.
        if update.tag and (update.deleted or repository.find(update.ref)):
            raise InputError(
                f"{update.tag}: a submitted tag cannot be moved or deleted. Use a new name."
            )


def _check_size(repository: Repository, updates: Sequence[Update]) -> None:
    """A small push that only cancels, chooses or deletes is always taken."""
    received = os.environ.get("GIT_QUARANTINE_PATH")
    is_small = not received or measure_files([Path(received)]).size < _SMALL_PUSH_BYTES
    if is_small and all(update.request or update.deleted for update in updates):
        return
    if excess := measure_files([repository.path]).excess(MAX_REPOSITORY_GB):
        raise InputError(f"your team's repository would have {excess}. Ask the organiser.")


def _checked_submission(
    repository: Repository, update: Update, team: Team, settings: GraderSettings
) -> Submission:
    """Validate the pushed tag and its commit, and return them as an unsaved submission."""
    tag = str(update.tag)
    if len(tag) > 100 or not is_printable(tag):
        raise InputError(f"{tag[:100]!r}: a tag name must be at most 100 printable characters.")
    if repository.describe(update.new)[0].split()[1] != "tag":
        raise InputError(
            f"{tag}: this is a lightweight tag. Replace it with an annotated tag:\n"
            f"  git tag -f -a -m MESSAGE {shlex.quote(tag)} {update.new[:12]}"
        )
    if not (sha := repository.find(f"{update.new}^{{commit}}")):
        raise InputError(f"{tag}: does not point to a commit. Tag a commit instead.")
    try:
        manifest = Commit(repository, sha).check(settings.rules.max_file_mb)
    except InputError as problem:
        raise InputError(f"{tag}: cannot be judged.\n{problem}") from None
    process = _process_identity(os.getppid()) or ""
    return Submission(
        team.id, settings.round, tag, update.new, sha, time.time(), process, manifest.debug
    )


def _admit(records: Database, new: Submission, settings: GraderSettings) -> None:
    """Save `new`, unless it repeats a tag or a commit, is too early or late, or is over quota."""
    if closed := why_closed(round_dates(records, settings), new.pushed):
        raise InputError(f"{new.tag}: cannot be submitted now. {closed}")
    earlier = records.submissions(team=new.team)
    for old in earlier:
        if old.tag == new.tag:
            raise InputError(f"{new.tag}: was submitted already. Use a new name.")
        if old.tag.startswith(f"{new.tag}/") or new.tag.startswith(f"{old.tag}/"):
            raise InputError(f"{new.tag}: git cannot store this beside {old.tag}. Use a new name.")
        if old.charged and (old.round, old.commit_sha) == (new.round, new.commit_sha):
            raise InputError(
                f"{new.tag}: this commit was submitted as {old.tag}, and a commit is judged only "
                "once. Commit a change first."
            )
    quota = quota_of(earlier, settings)
    if not quota.left(new.pushed):
        raise InputError(f"{new.tag}: over the quota. {quota.describe(new.pushed)}")
    records.save(new)


def resolve_arrivals(repository: Repository, records: Database, team: Team) -> None:
    """Queue submissions whose tag exists, and drop failed pushes."""
    for pending in records.submissions(team=team.id, state=State.ARRIVING):
        # Check the process before the tag: git could create the tag and exit between the checks.
        pusher = pending.pusher
        pushing = pusher and _process_identity(int(pusher.split()[0])) == pusher
        if repository.find(_TAGS + pending.tag) == pending.tag_sha:
            pending.pusher = ""
            records.set_state(pending, State.QUEUED)
        elif not pushing:
            records.delete(pending)


def _process_identity(pid: int) -> str | None:
    """Identify a live process by its PID and start time, since a PID alone can be reused."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{pid} {process.create_time() - psutil.boot_time():.1f}"
    return None


@contextmanager
def _as_internal_error() -> Iterator[None]:
    """Hide an organiser's input error from the team: the message may reveal a private game."""
    try:
        yield
    except InputError as error:
        raise Failure(str(error)) from None


def _tell_team(text: str) -> None:
    sys.stderr.buffer.write(printable(text).encode() + b"\n")
