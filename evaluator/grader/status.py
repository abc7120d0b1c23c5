"""A team's quota and status. The status is a JSON blob under a ref in the team's repository."""

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluator.documents.errors import InputError
from evaluator.documents.storage import Format
from evaluator.grader.queue import Queue, State, Submission, Team
from evaluator.grader.repository import GitError, Repository
from evaluator.grader.settings import GraderSettings

DAY = 24 * 3600
STATUS = Format("procgen-kit status", 1)
REF = "refs/grader/status"


@dataclass(frozen=True)
class Quota:
    """How many submissions a team has left. The hooks and `procgen-kit status` both use this."""

    per_day: int
    per_round: int
    charged: Sequence[float]
    """The push times of this round's submissions that count against the quota."""

    @property
    def left_in_round(self) -> int:
        return max(0, self.per_round - len(self.charged))

    def left(self, now: float) -> int:
        return max(0, min(self.per_day - len(self._recent(now)), self.left_in_round))

    def next_available_at(self, now: float) -> float | None:
        """Return when the team next regains a submission, or None if waiting will not add any."""
        recent = self._recent(now)
        if not recent or self.left(now) == self.left_in_round:
            return None
        return recent[max(0, len(recent) - self.per_day)] + DAY

    def describe(self, now: float) -> str:
        if not self.per_round:
            return "The round is closed."
        text = (
            f"Submissions left: {self.left(now)} of {self.per_day} in 24 hours, "
            f"{self.left_in_round} of {self.per_round} in this round."
        )
        if when := self.next_available_at(now):
            hours, minutes = divmod(int((when - now) // 60) + 1, 60)
            text += f" One more is available at {format_time(when)}, in {hours} h {minutes} min."
        return text

    def _recent(self, now: float) -> list[float]:
        return sorted(pushed for pushed in self.charged if pushed > now - DAY)


def format_time(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(when))


def quota_of(submissions: Iterable[Submission], settings: GraderSettings) -> Quota:
    charged = [s.pushed for s in submissions if s.charged and s.round == settings.round]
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
        "submissions": [status_entry(entry) for entry in submissions],
    }
    text = json.dumps(STATUS.stamp(status)).encode()
    blob = repository.run("hash-object", "-w", "--stdin", stdin=text)
    # This ref is only written inside a transaction, so any lock file was left by a killed process.
    (repository.path / f"{REF}.lock").unlink(missing_ok=True)
    repository.run("update-ref", REF, blob)
    return quota


def status_entry(submission: Submission) -> dict[str, Any]:
    keys = ("id", "tag", "round", "pushed", "debug", "state", "charged", "message", "tracks")
    return {key: getattr(submission, key) for key in keys} | {"commit": submission.commit_sha}


def fetch(repository: Repository, remote: str) -> dict[str, Any] | None:
    """Fetch the team's status from `remote`. Return None if the remote is not a grader."""
    try:
        if not repository.run("ls-remote", "--", remote, REF):
            return None
        repository.run("fetch", "--no-tags", "--no-recurse-submodules", "--", remote, REF)
    except GitError as error:
        raise InputError(f"{error}\nThe remote {remote!r} cannot be reached.") from None
    text = repository.read("cat-file", "blob", "FETCH_HEAD")
    return STATUS.unstamp(json.loads(text), Path(remote))
