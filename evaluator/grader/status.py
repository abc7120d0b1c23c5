"""A team's quota and status. The status is a JSON blob under a ref in the team's repository."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluator.documents.errors import InputError
from evaluator.documents.storage import Format
from evaluator.documents.text import format_time
from evaluator.grader.database import Database, State, Submission, Team
from evaluator.grader.folder import GraderFolder
from evaluator.grader.repository import GitError, Repository
from evaluator.grader.settings import GraderSettings

DAY = 24 * 3600
STATUS = Format("procgen-kit status", 1)
REF = "refs/grader/status"
_HIDDEN = {"state": "hidden", "message": "", "tracks": {}}  # An entry in an unreleased final.
_REFUSALS_SHOWN = 20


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


def quota_of(submissions: Iterable[Submission], settings: GraderSettings) -> Quota:
    charged = [s.pushed for s in submissions if s.charged and s.round == settings.round]
    return Quota(settings.per_day, settings.per_round, charged)


def round_dates(records: Database, settings: GraderSettings) -> dict[str, Any]:
    began = settings.round in records.finals()
    return {"opens": settings.opens, "closes": settings.closes, "final_began": began}


def why_closed(dates: Mapping[str, Any], now: float) -> str | None:
    """Return why the round takes no submission now, or None if it is open."""
    if (opens := dates["opens"]) is not None and now < opens:
        return f"The round opens at {format_time(opens)}."
    if (closes := dates["closes"]) is not None and now >= closes:
        return f"The round closed at {format_time(closes)}."
    return "The round is closed, since its final has begun." if dates["final_began"] else None


def describe_round(records: Database, settings: GraderSettings) -> str:
    until = f" until {format_time(settings.closes)}" if settings.closes else ""
    closed = why_closed(round_dates(records, settings), time.time())
    if not (closed or settings.per_round):
        closed = "It takes no submission, since per_round is 0."
    return f"This is round {settings.round}. {closed or f'It is open{until}.'}"


def describe_quota(status: Mapping[str, Any], now: float) -> str:
    if closed := why_closed(status, now):
        return closed
    text = Quota(**status["quota"]).describe(now)
    closes = status["closes"]
    return f"{text} The round closes at {format_time(closes)}." if closes else text


def team_status(records: Database, team: Team, settings: GraderSettings) -> dict[str, Any]:
    """Return all that the team may know. Released clients refuse a new key within `quota`."""
    submissions = [s for s in records.submissions(team=team.id) if s.state is not State.ARRIVING]
    finals = records.finals()
    base_url = settings.team_pages_url.rstrip("/")
    return {
        "title": settings.title,
        "team": team.name,
        "round": settings.round,
        **round_dates(records, settings),
        "updated": time.time(),
        "rules": settings.rules.model_dump(mode="json"),
        "quota": vars(quota_of(submissions, settings)),
        "submissions": [status_entry(entry) for entry in submissions],
        "final": [
            status_entry(entry) | ({} if finals[entry.round].released else _HIDDEN)
            for entry in records.submissions(team=team.id, final=True)
        ],
        "page": f"{base_url}/{team.page_token}/index.html" if base_url else None,
        "fetch_error": team.fetch_error,
        "refusals": [
            {"tag": refusal.tag, "time": refusal.time, "message": refusal.message}
            for refusal in records.refusals(team)[-_REFUSALS_SHOWN:]
        ],
    }


def publish(
    repository: Repository, records: Database, team: Team, settings: GraderSettings
) -> dict[str, Any]:
    status = team_status(records, team, settings)
    text = json.dumps(STATUS.stamp(status)).encode()
    blob = repository.run("hash-object", "-w", "--stdin", stdin=text)
    # This ref is only written inside a transaction, so any lock file was left by a killed process.
    (repository.path / f"{REF}.lock").unlink(missing_ok=True)
    repository.run("update-ref", REF, blob)
    return status


def publish_all(
    folder: GraderFolder, records: Database, settings: GraderSettings, teams: Iterable[Team] = ()
) -> None:
    """Publish the status of `teams`, or of every team, unless its repository has been removed."""
    for team in teams or records.teams():
        if folder.repository(team).path.exists():
            publish(folder.repository(team), records, team, settings)


def status_entry(submission: Submission) -> dict[str, Any]:
    keys = ("id", "tag", "round", "pushed", "debug", "state", "charged", "message", "tracks")
    entry = {key: getattr(submission, key) for key in keys}
    return entry | {"commit": submission.commit_sha, "chosen": submission.chosen}


def fetch(repository: Repository, remote: str) -> dict[str, Any] | None:
    """Fetch the team's status from `remote`. Return None if the remote is not a grader."""
    try:
        if not (listing := repository.run("ls-remote", "--", remote, REF)):
            return None
        repository.check_object_format(listing.split()[0])
        repository.run("fetch", "--no-tags", "--no-recurse-submodules", "--", remote, REF)
    except GitError as error:
        raise InputError(f"{error}\nThe remote {remote!r} cannot be reached.") from None
    text = repository.read("cat-file", "blob", "FETCH_HEAD")
    status = STATUS.unstamp(json.loads(text), Path(remote))
    # Releases up to 0.2.0 publish fewer keys under the same version. This rule tells them apart.
    if "max_disk_gb" not in status["rules"]:
        raise InputError(
            f"{remote}: the grader is too old for this release of procgen-kit. Ask the organiser "
            "to upgrade it, and to start `grader run` again."
        )
    return status
