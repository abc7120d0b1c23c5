"""The grader's records, in SQLite: teams, rounds and submissions. See docs/formats.md."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from evaluator.documents.errors import Failure, InputError
from evaluator.grader.settings import Contest

VERSION = 1

_SCHEMA = f"""
CREATE TABLE teams (id INTEGER PRIMARY KEY, name TEXT NOT NULL, folder TEXT NOT NULL UNIQUE);
CREATE TABLE rounds (number INTEGER PRIMARY KEY, contest TEXT NOT NULL);
CREATE TABLE submissions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    team INTEGER NOT NULL REFERENCES teams,
    round INTEGER NOT NULL,
    tag TEXT NOT NULL,
    tag_sha TEXT NOT NULL,
    commit_sha TEXT NOT NULL,
    pushed REAL NOT NULL,
    pusher TEXT NOT NULL,
    debug INTEGER NOT NULL,
    state TEXT NOT NULL,
    charged INTEGER NOT NULL,
    faults INTEGER NOT NULL,
    not_before REAL NOT NULL,
    message TEXT NOT NULL,
    tracks TEXT NOT NULL,
    UNIQUE (team, tag)
);
PRAGMA user_version = {VERSION};
"""


class State(StrEnum):
    ARRIVING = "arriving"
    """Accepted and counted against the quota, but git has not created the tag yet."""
    QUEUED = "queued"
    RUNNING = "running"
    SCORED = "scored"
    FAILED = "failed"  # `run.sh --setup` failed or the commit was refused, so no game was judged.
    FAULT = "grader's fault"
    DISQUALIFIED = "disqualified"


@dataclass(frozen=True)
class Team:
    id: int
    name: str
    folder: str
    """The team's repository is `teams/<folder>.git`."""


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
    charged: bool = True
    """Whether the submission counts against the quota."""
    faults: int = 0  # Attempts that ended in a grader error.
    not_before: float = 0.0  # The earliest time of the next attempt.
    message: str = ""
    tracks: dict[str, Any] = field(default_factory=dict)
    """Each track's result, limited to what the team may see. Empty until every track is scored."""
    id: int | None = None


def failed_games(tracks: dict[str, Any]) -> set[str]:
    return {failure["game"] for track in tracks.values() for failure in track["failures"]}


class Queue:
    """Queries and updates of the database, within one exclusive transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute

    def teams(self) -> list[Team]:
        return [Team(**row) for row in self._execute("SELECT * FROM teams ORDER BY id")]

    def team_of(self, submission: Submission) -> Team:
        return next(team for team in self.teams() if team.id == submission.team)

    def add_team(self, name: str, folder: str) -> Team:
        added = self._execute("INSERT INTO teams VALUES (NULL, ?, ?) RETURNING *", (name, folder))
        return Team(**added.fetchone())

    def submissions(self, **filters: object) -> list[Submission]:
        """Return the submissions whose columns equal the given values, oldest first."""
        where = " AND ".join(f"{column} = :{column}" for column in filters) or "1"
        rows = self._execute(f"SELECT * FROM submissions WHERE {where} ORDER BY id", filters)
        return [_from_row(dict(row)) for row in rows]

    def count_ahead(self, submission: Submission) -> int:
        query = "SELECT count(*) FROM submissions WHERE id < ? AND state IN (?, ?)"
        return self._execute(query, (submission.id, State.QUEUED, State.RUNNING)).fetchone()[0]

    def save(self, submission: Submission) -> None:
        row = asdict(submission) | {"tracks": json.dumps(submission.tracks)}
        columns, values = ", ".join(row), ", ".join(f":{column}" for column in row)
        saved = self._execute(f"REPLACE INTO submissions ({columns}) VALUES ({values})", row)
        submission.id = saved.lastrowid

    def delete(self, submission: Submission) -> None:
        self._execute("DELETE FROM submissions WHERE id = ?", (submission.id,))

    def contests(self) -> dict[int, Contest]:
        """Return the rules by round number. Every round with a submission has an entry."""
        rows = self._execute("SELECT number, contest FROM rounds ORDER BY number")
        return {number: Contest.model_validate_json(contest) for number, contest in rows}

    def save_contest(self, number: int, contest: Contest) -> None:
        self._execute("REPLACE INTO rounds VALUES (?, ?)", (number, contest.model_dump_json()))


def _from_row(row: dict[str, Any]) -> Submission:
    row |= {"state": State(row["state"]), "tracks": json.loads(row["tracks"])}
    row |= {flag: bool(row[flag]) for flag in ("debug", "charged")}
    return Submission(**row)


def create(path: Path) -> None:
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"BEGIN; {_SCHEMA} COMMIT;")


@contextmanager
def transaction(path: Path) -> Iterator[Queue]:
    """Open a transaction that commits when the block ends, or rolls back on an exception."""
    try:
        connection = sqlite3.connect(f"{path.as_uri()}?mode=rw", timeout=60, uri=True)
        with closing(connection), connection:
            connection.row_factory = sqlite3.Row
            connection.execute("BEGIN IMMEDIATE")
            if (version := connection.execute("PRAGMA user_version").fetchone()[0]) != VERSION:
                raise InputError(
                    f"{path}: the queue has format version {version}, but this release reads "
                    f"version {VERSION}. Upgrade procgen-kit."
                )
            yield Queue(connection)
    except sqlite3.Error as error:
        raise Failure(f"{path}: {error}. Check the file, its permissions and the disk.") from None
