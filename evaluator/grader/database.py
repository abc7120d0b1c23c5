"""The grader's records, in SQLite: teams, rounds and submissions. See docs/formats.md."""

import json
import secrets
import sqlite3
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from evaluator.documents.errors import Failure, InputError
from evaluator.grader.schema import VERSION, migrate
from evaluator.grader.settings import Contest


class State(StrEnum):
    ARRIVING = "arriving"
    """Accepted and counted against the quota, but git has not created the tag yet."""
    QUEUED = "queued"
    RUNNING = "running"
    SCORED = "scored"
    FAILED = "failed"  # `run.sh --setup` failed or the commit was refused, so no game was judged.
    FAULT = "grader's fault"
    DISQUALIFIED = "disqualified"
    CANCELLED = "cancelled"


# The states that may follow each state. An organiser's retry leads back to QUEUED. The submission
# keeps any score meanwhile, so it can be disqualified, and is SCORED again if the retry is stopped.
_TRANSITIONS: dict[State, set[State]] = {
    State.ARRIVING: {State.QUEUED},
    State.QUEUED: {State.RUNNING, State.CANCELLED, State.SCORED, State.DISQUALIFIED},
    State.RUNNING: set(State) - {State.ARRIVING, State.RUNNING},
    State.SCORED: {State.QUEUED, State.DISQUALIFIED},
    State.FAILED: {State.QUEUED},
    State.FAULT: {State.QUEUED, State.CANCELLED},
    State.DISQUALIFIED: {State.SCORED},
    State.CANCELLED: set(),
}


@dataclass(frozen=True)
class Team:
    id: int
    name: str
    folder: str
    """The team's repository is `teams/<folder>.git`."""
    page_token: str
    """The unguessable name of the folder of the team's own pages."""
    url: str
    """The git URL from which the grader fetches the team's tags, if the team has one."""
    fetch_error: str


@dataclass
class Submission:
    team: int
    round: int
    tag: str
    tag_sha: str
    commit_sha: str
    pushed: float
    pusher: str = ""
    """The PID and start time of the git process that is receiving the push."""
    debug: bool = False
    state: State = State.ARRIVING
    """Only `Database.set_state` changes this."""
    charged: bool = True
    """Whether the submission counts against the quota."""
    faults: int = 0  # Attempts that ended in a grader error.
    not_before: float = 0.0  # The earliest time of the next attempt.
    message: str = ""
    tracks: dict[str, Any] = field(default_factory=dict)
    """Each track's result, limited to what the team may see. Empty until every track is scored."""
    started: float = 0.0  # When its latest attempt began, or 0 if none has.
    chosen: bool = False
    """Whether the team has chosen it for the round's final."""
    final: bool = False
    """Whether this is an entry in a final: a second record of a tag, which uses no quota."""
    id: int | None = None

    def score(self, track: str) -> float:
        """The score to rank by. It is rounded so that equal returns tie, in whatever order."""
        return round(self.tracks[track]["value"], 10)

    def label(self, team: Team) -> str:
        return f"{team.name}, {self.tag}{' (final)' if self.final else ''}"


@dataclass
class Final:
    round: int
    contest: Contest
    secret: str
    released: bool


class Refusal(NamedTuple):
    """A tag that was fetched from a team's own URL, and that the hooks refused."""

    team: int
    tag: str
    sha: str
    time: float
    message: str


class Changes(NamedTuple):
    """What has changed since the pages were last written."""

    last_id: int
    teams: set[int]
    submissions: list[Submission]


def failed_games(tracks: dict[str, Any]) -> set[str]:
    return {failure["game"] for track in tracks.values() for failure in track["failures"]}


Publish = Callable[["Database", Team], object]
"""Writes a team's status to the team's repository."""


class Database:
    """Queries and updates of the database, within one exclusive transaction."""

    def __init__(self, connection: sqlite3.Connection, publish: Publish | None) -> None:
        self._execute = connection.execute
        self._publish = publish

    def teams(self) -> list[Team]:
        return [Team(**row) for row in self._execute("SELECT * FROM teams ORDER BY id")]

    def team_of(self, submission: Submission) -> Team:
        return next(team for team in self.teams() if team.id == submission.team)

    def add_team(self, name: str, folder: str) -> Team:
        query = "INSERT INTO teams (name, folder, page_token) VALUES (?, ?, ?) RETURNING *"
        team = Team(**self._execute(query, (name, folder, uuid.uuid4().hex)).fetchone())
        self.mark_changed(team.id)
        return team

    def save_team(self, team: Team) -> None:
        query = "UPDATE teams SET url = :url, fetch_error = :fetch_error WHERE id = :id"
        self._execute(query, asdict(team))
        self.mark_changed(team.id)

    def submissions(self, final: bool | None = False, **filters: object) -> list[Submission]:
        """Return the submissions whose columns equal the given values, oldest first.

        The entries of finals are left out, unless `final` is True (only those) or None (both).
        """
        if final is not None:
            filters["final"] = final
        where = " AND ".join(f"{column} = :{column}" for column in filters) or "1"
        rows = self._execute(f"SELECT * FROM submissions WHERE {where} ORDER BY id", filters)
        return [_from_row(dict(row)) for row in rows]

    def latest_per_commit(self, **filters: object) -> list[Submission]:
        """Return the submissions and final entries whose commit was not entered again later."""
        found = self.submissions(final=None, **filters)
        return list({(each.team, each.round, each.commit_sha): each for each in found}.values())

    def reread(self, submission: Submission) -> Submission:
        """Return the submission as it is now. A team or the organiser may have changed it."""
        return self.submissions(id=submission.id, final=None)[0]

    def last_starts(self) -> dict[int, float]:
        """Return when each team that has submitted last had a submission started."""
        return dict(self._execute("SELECT team, max(started) FROM submissions GROUP BY team"))

    def save(self, submission: Submission) -> None:
        row = asdict(submission) | {"tracks": json.dumps(submission.tracks)}
        columns, values = ", ".join(row), ", ".join(f":{column}" for column in row)
        saved = self._execute(f"REPLACE INTO submissions ({columns}) VALUES ({values})", row)
        submission.id = saved.lastrowid
        self.mark_changed(submission.team, submission.id)

    def set_state(self, submission: Submission, state: State, message: str = "") -> None:
        """Check that `state` may come next, save the submission, and publish its team's status."""
        if state not in _TRANSITIONS[submission.state]:
            raise Failure(f"{submission.tag} cannot go from '{submission.state}' to '{state}'.")
        submission.state = state
        submission.message = message
        self.save(submission)
        if self._publish:
            self._publish(self, self.team_of(submission))

    def end_without_score(
        self, submission: Submission, state: State, message: str, refund: bool
    ) -> None:
        """End the current attempt. If it was a retry, the score from before the retry stands."""
        if submission.tracks:
            state = State.SCORED
            message = f"The retry did not finish, so the earlier score is kept. {message}"
        elif refund and not submission.final:
            submission.charged = False
            message += " No quota was used."
        self.set_state(submission, state, message)

    def delete(self, submission: Submission) -> None:
        self._execute("DELETE FROM submissions WHERE id = ?", (submission.id,))

    def contests(self) -> dict[int, Contest]:
        """Return the rules by round number. Every round with a submission has an entry."""
        rows = self._execute("SELECT number, contest FROM rounds ORDER BY number")
        return {number: Contest.model_validate_json(contest) for number, contest in rows}

    def save_contest(self, number: int, contest: Contest) -> None:
        """Store a round's rules. A new round also gets the secret seed of its levels."""
        query = "INSERT INTO rounds VALUES (?, ?, ?) "
        query += "ON CONFLICT (number) DO UPDATE SET contest = excluded.contest"
        self._execute(query, (number, contest.model_dump_json(), secrets.token_hex(16)))

    def contest_and_secret(self, submission: Submission) -> tuple[Contest, str]:
        source = "finals WHERE round = ?" if submission.final else "rounds WHERE number = ?"
        query = f"SELECT contest, secret FROM {source}"
        contest, secret = self._execute(query, (submission.round,)).fetchone()
        return Contest.model_validate_json(contest), secret

    def finals(self) -> dict[int, Final]:
        return {
            number: Final(number, Contest.model_validate_json(contest), secret, bool(released))
            for number, contest, secret, released in self._execute("SELECT * FROM finals")
        }

    def save_final(self, final: Final) -> None:
        row = final.round, final.contest.model_dump_json(), final.secret, final.released
        self._execute("REPLACE INTO finals VALUES (?, ?, ?, ?)", row)

    def refusals(self, team: Team) -> list[Refusal]:
        rows = self._execute("SELECT * FROM refusals WHERE team = ? ORDER BY rowid", (team.id,))
        return [Refusal(*row) for row in rows]

    def add_refusal(self, refusal: Refusal) -> None:
        self._execute("INSERT INTO refusals VALUES (?, ?, ?, ?, ?)", refusal)
        self.mark_changed(refusal.team)

    def delete_refusal(self, refusal: Refusal) -> None:
        self._execute("DELETE FROM refusals WHERE team = ? AND tag = ? AND sha = ?", refusal[:3])
        self.mark_changed(refusal.team)

    def mark_changed(self, team: int, submission: int | None = None) -> None:
        """Note that a team's page, and optionally a submission's pages, must be written again."""
        self._execute("INSERT INTO changes VALUES (NULL, ?, ?)", (team, submission))

    def changes(self) -> Changes:
        rows = self._execute("SELECT id, team FROM changes ORDER BY id").fetchall()
        query = "SELECT * FROM submissions WHERE id IN (SELECT submission FROM changes)"
        submissions = [_from_row(dict(row)) for row in self._execute(query)]
        return Changes(rows[-1]["id"] if rows else 0, {row["team"] for row in rows}, submissions)

    def clear_changes(self, last_id: int) -> None:
        self._execute("DELETE FROM changes WHERE id <= ?", (last_id,))


def _from_row(row: dict[str, Any]) -> Submission:
    row |= {"state": State(row["state"]), "tracks": json.loads(row["tracks"])}
    for track in row["tracks"].values():
        track.setdefault("judge_versions", [1])
        if "runs" not in track:  # It was stored with a bootstrap interval, which is too narrow.
            track["runs"] = {game: [score] for game, score in track["games"].items()}
            track["low"] = track["high"] = track["value"]
    row |= {flag: bool(row[flag]) for flag in ("debug", "charged", "chosen", "final")}
    return Submission(**row)


def create(path: Path) -> None:
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("BEGIN")
        migrate(connection, version=0)


@contextmanager
def transaction(path: Path, publish: Publish | None) -> Iterator[Database]:
    """Open a transaction that commits when the block ends, or rolls back on an exception.

    Each change of state calls `publish`. Without it, the caller must publish any such change.
    """
    try:
        connection = sqlite3.connect(f"{path.as_uri()}?mode=rw", timeout=60, uri=True)
        with closing(connection), connection:
            connection.row_factory = sqlite3.Row
            connection.execute("BEGIN IMMEDIATE")
            if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise InputError(
                    f"{path}: the queue has format version {version}, but this release reads "
                    f"only up to version {VERSION}. Upgrade procgen-kit."
                )
            if not version:
                raise InputError(f"{path}: is empty or damaged. Restore it from a backup.")
            if version < VERSION:
                migrate(connection, version)
            yield Database(connection, publish)
    except sqlite3.Error as error:
        raise Failure(f"{path}: {error}. Check the file, its permissions and the disk.") from None
