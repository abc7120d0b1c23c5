"""The tables of the grader's database, as one migration per format version. See docs/formats.md."""

import sqlite3

# Version 2 replaces `submissions`, so only the order of its columns matters here.
_VERSION_1 = """
CREATE TABLE teams (id INTEGER PRIMARY KEY, name TEXT NOT NULL, folder TEXT NOT NULL UNIQUE);
CREATE TABLE rounds (number INTEGER PRIMARY KEY, contest TEXT NOT NULL);
CREATE TABLE submissions (
    id, team, round, tag, tag_sha, commit_sha, pushed, pusher, debug, state, charged, faults,
    not_before, message, tracks
)
"""
# SQLite cannot alter a UNIQUE constraint, so `submissions` is copied to a new table.
_VERSION_2 = """
ALTER TABLE teams ADD page_token TEXT NOT NULL DEFAULT '';
ALTER TABLE teams ADD url TEXT NOT NULL DEFAULT '';
ALTER TABLE teams ADD fetch_error TEXT NOT NULL DEFAULT '';
UPDATE teams SET page_token = lower(hex(randomblob(16)));
ALTER TABLE rounds ADD secret TEXT NOT NULL DEFAULT '';
UPDATE rounds SET secret = lower(hex(randomblob(16)));
CREATE TABLE finals (
    round INTEGER PRIMARY KEY,
    contest TEXT NOT NULL,
    secret TEXT NOT NULL,
    released INTEGER NOT NULL
);
CREATE TABLE refusals (
    team INTEGER NOT NULL REFERENCES teams,
    tag TEXT NOT NULL,
    sha TEXT NOT NULL,
    time REAL NOT NULL,
    message TEXT NOT NULL
);
ALTER TABLE submissions RENAME TO earlier;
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
    started REAL NOT NULL,
    chosen INTEGER NOT NULL,
    final INTEGER NOT NULL,
    UNIQUE (team, tag, final)
);
INSERT INTO submissions
    SELECT *, iif(state IN ('arriving', 'queued') AND tracks = '{}', 0, pushed), 0, 0 FROM earlier;
DROP TABLE earlier;
CREATE INDEX submissions_by_state ON submissions (state);
CREATE TABLE changes (id INTEGER PRIMARY KEY AUTOINCREMENT, team INTEGER, submission INTEGER);
INSERT INTO changes SELECT NULL, team, id FROM submissions;
INSERT INTO changes SELECT NULL, id, NULL FROM teams
"""
_MIGRATIONS = (_VERSION_1, _VERSION_2)
VERSION = len(_MIGRATIONS)


def migrate(connection: sqlite3.Connection, version: int) -> None:
    """Upgrade from `version`, which is 0 for a new database, within the caller's transaction."""
    for migration in _MIGRATIONS[version:]:
        for statement in migration.split(";"):  # `executescript` would commit first.
            connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {VERSION}")
