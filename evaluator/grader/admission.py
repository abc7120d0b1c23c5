"""Which pushes a grader takes, and how a taken tag joins the queue.

git asks first and makes the tag afterwards, and may fail or be killed in between. So an accepted
tag is first recorded as arriving, and `settle` later looks at what became of it.
"""

import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from evaluator.documents.errors import InputError
from evaluator.grader.commit import Commit
from evaluator.grader.queue import Queue, State, Submission, Team
from evaluator.grader.repository import TAG_PREFIX, Repository
from evaluator.grader.settings import GraderSettings
from evaluator.grader.status import quota_of

_TAGS = "refs/tags/"
_OPEN_TO_TEAMS = ("refs/heads/", _TAGS, "refs/notes/")


class Update(NamedTuple):
    """One line of a hook's input. An id of zeros stands for no object."""

    old: str
    new: str
    ref: str

    @property
    def tag(self) -> str | None:
        """Its name, if it is a submission's tag."""
        return self.ref.removeprefix(_TAGS) if self.ref.startswith(_TAGS + TAG_PREFIX) else None


def check_refs(repository: Repository, updates: Sequence[Update]) -> None:
    for update in updates:
        if not update.ref.startswith(_OPEN_TO_TEAMS):
            raise InputError(f"{update.ref}: only branches, tags and notes can be pushed here.")
        # `old` is only the pusher's word for what was there.
        if update.tag and (not update.new.strip("0") or repository.find(update.ref)):
            raise InputError(
                f"{update.tag}: a submitted tag cannot be moved or deleted. Use a new name."
            )


def candidate(
    repository: Repository, update: Update, team: Team, settings: GraderSettings, pusher: int
) -> Submission:
    """The submission that `update` makes, if its tag and its commit are fit to judge."""
    tag = str(update.tag)
    if len(tag) > 100 or not tag.isprintable():
        raise InputError(f"{tag[:100]!r}: use up to 100 printable characters in a tag's name.")
    if repository.describe(update.new)[0].split()[1] != "tag":
        raise InputError(
            f"{tag}: a lightweight tag. Make an annotated one in its place:\n"
            f"  git tag -f -a -m MESSAGE {shlex.quote(tag)} {update.new[:12]}"
        )
    if not (sha := repository.find(f"{update.new}^{{commit}}")):
        raise InputError(f"{tag}: does not point to a commit. Tag one.")
    try:
        manifest = Commit(repository, sha).check(settings.rules.max_file_mb)
    except InputError as problem:
        raise InputError(f"{tag}: cannot be judged.\n{problem}") from None
    process = _identity(pusher) or ""
    return Submission(
        team.id, settings.round, tag, update.new, sha, time.time(), process, manifest.debug
    )


def admit(records: Queue, new: Submission, settings: GraderSettings) -> None:
    earlier = records.submissions(team=new.team)
    for each in earlier:
        if each.tag == new.tag:
            raise InputError(f"{new.tag}: was submitted already. Use a new name.")
        if each.charged and (each.round, each.commit_sha) == (new.round, new.commit_sha):
            raise InputError(
                f"{new.tag}: its commit was submitted as {each.tag}, and a commit is judged once. "
                "Commit a change first."
            )
    quota = quota_of(earlier, settings)
    if not quota.left(new.pushed):
        raise InputError(f"{new.tag}: over the quota. {quota.describe(new.pushed)}")
    records.save(new)


def settle(repository: Repository, records: Queue, team: Team) -> bool:
    """Queue the arriving tags that git has made, and forget those that it never will."""
    queued = False
    for each in records.submissions(team=team.id, state=State.ARRIVING):
        # In this order, or git could make the tag and exit between the two looks.
        pushing = each.pusher and _identity(int(each.pusher.split()[0])) == each.pusher
        if repository.find(_TAGS + each.tag) == each.tag_sha:
            each.state, each.pusher, queued = State.QUEUED, "", True
            records.save(each)
        elif not pushing:
            records.forget(each)
    return queued


def _identity(pid: int) -> str | None:
    """Names a live process. Its id alone may be used again."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{pid} {process.create_time() - psutil.boot_time():.1f}"
    return None
