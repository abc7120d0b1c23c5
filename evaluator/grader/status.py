"""What a team may know of its submissions. It travels as a blob, behind a ref in its repository."""

import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evaluator.documents.errors import InputError
from evaluator.documents.storage import Format
from evaluator.grader.queue import Queue, State, Submission, Team
from evaluator.grader.quota import Quota
from evaluator.grader.repository import GitError, Repository
from evaluator.grader.settings import GraderSettings

STATUS = Format("procgen-kit status", 1)
REF = "refs/grader/status"


def quota_of(submissions: Iterable[Submission], settings: GraderSettings) -> Quota:
    charged = [each.pushed for each in submissions if each.charged and each.round == settings.round]
    return Quota(settings.per_day, settings.per_round, charged)


def publish(repository: Repository, records: Queue, team: Team, settings: GraderSettings) -> Quota:
    submissions = [s for s in records.submissions(team=team.id) if s.state is not State.ARRIVING]
    quota = quota_of(submissions, settings)
    status = {
        "title": settings.title,
        "team": team.name,
        "round": settings.round,
        "updated": time.time(),
        "rules": settings.rules.model_dump(mode="json"),
        "quota": vars(quota),
        "submissions": [shown(each) for each in submissions],
    }
    text = json.dumps(STATUS.stamp(status)).encode()
    blob = repository.run("hash-object", "-w", "--stdin", given=text)
    # Only the holder of `records` writes this ref, so a lock on it was left by a killed process.
    (repository.path / f"{REF}.lock").unlink(missing_ok=True)
    repository.run("update-ref", REF, blob)
    return quota


def shown(submission: Submission) -> dict[str, Any]:
    keys = ("id", "tag", "round", "pushed", "debug", "state", "charged", "message", "tracks")
    return {key: getattr(submission, key) for key in keys} | {"commit": submission.commit_sha}


def fetch(repository: Repository, remote: str) -> dict[str, Any] | None:
    """The status that `remote` publishes; None if it is no grader."""
    try:
        if not repository.run("ls-remote", "--", remote, REF):
            return None
        repository.run("fetch", "--no-tags", "--no-recurse-submodules", "--", remote, REF)
    except GitError as error:
        raise InputError(f"{error}\nThe remote {remote!r} cannot be reached.") from None
    text = repository.read("cat-file", "blob", "FETCH_HEAD")
    return STATUS.unstamp(json.loads(text), Path(remote))
