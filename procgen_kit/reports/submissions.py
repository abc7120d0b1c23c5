"""Terminal reports of a team's submissions, or of a grader's whole queue."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from rich.table import Table

from evaluator.documents.text import format_time
from evaluator.grader.database import Submission, Team, failed_games
from evaluator.grader.folder import GraderFolder
from evaluator.grader.status import describe_quota, status_entry
from evaluator.scoring.statistics import Interval
from procgen_kit.notes import format_note
from procgen_kit.reports.tables import games_table, text_table

_LOGS_SHOWN = 3


def status_report(status: dict[str, Any], tag: str | None) -> Iterator[Table | str]:
    """Yield a table of all submissions, then the details of `tag` (by default, the latest)."""
    submissions = status["submissions"]
    heading = f"{status['title']}, round {status['round']}"
    yield f"{status['team']}, in {heading}. Last changed {format_time(status['updated'])}."
    if page := status["page"]:
        yield f"Your team's pages, with curves, videos and logs: {page}"
    yield describe_quota(status, time.time()) + "\n"
    if status["fetch_error"]:
        yield f"Your git URL: {status['fetch_error']}"
    for refusal in status["refusals"][-_LOGS_SHOWN:]:
        yield f"Refused at {format_time(refusal['time'])}: {refusal['message']}"
    if not submissions:
        yield "Nothing has been submitted yet."
        return
    yield _overview(submissions, "round")
    if final := status["final"]:
        yield from ("\nIn the final:", _overview(final, "round"))
    latest = next((s for s in reversed(submissions) if s["state"] != "cancelled"), submissions[-1])
    shown = next((s for s in submissions if s["tag"] == tag), latest)
    yield from _details(shown, shown["tag"])
    for entry in final:
        if entry["tag"] == shown["tag"] and entry["tracks"]:
            yield from _details(entry, f"{entry['tag']} in the final")


def queue_report(
    folder: GraderFolder, teams: Sequence[Team], submissions: Sequence[Submission]
) -> Iterator[Table | str]:
    table = text_table("team", "remote", "own pages")
    names = {team.id: team.name for team in teams}
    for team in teams:
        remote = team.url or str(folder.repository(team).path)
        table.add_row(team.name, remote, str(folder.team_page(team).relative_to(folder.path)))
    yield table
    yield from (f"{team.name}: {team.fetch_error}" for team in teams if team.fetch_error)
    rows = [
        status_entry(s)
        | {"team": names[s.team], "round": f"{s.round}{' final' if s.final else ''}"}
        for s in submissions
    ]
    yield from ("", _overview(rows, "id", "round", "team"))


def _overview(submissions: list[dict[str, Any]], *first_columns: str) -> Table:
    tracks = list(dict.fromkeys(track for entry in submissions for track in entry["tracks"]))
    table = text_table(*first_columns, "tag", "commit", "pushed", "state", *tracks)
    for entry in submissions:
        results = entry["tracks"]
        failures = f", {count} failed" if (count := len(failed_games(results))) else ""
        marks = "".join(f", {key}" for key in ("debug", "chosen") if entry[key])
        state = entry["state"] + failures + marks
        table.add_row(
            *(str(entry[key]) for key in first_columns),
            *(entry["tag"], entry["commit"][:10], format_time(entry["pushed"]), state),
            *(f"{_interval(results[t]):.3f}" if t in results else "-" for t in tracks),
        )
    return table


def _interval(result: dict[str, Any]) -> Interval:
    """A score that has no interval is stored with equal bounds."""
    if result["low"] == result["high"]:
        return Interval(result["value"])
    return Interval(result["value"], result["low"], result["high"])


def _details(submission: dict[str, Any], name: str) -> Iterator[Table | str]:
    results = submission["tracks"]
    yield f"\n{name}: {submission['state']}. {submission['message']}".rstrip()
    if not results:
        return
    table = games_table(*results)
    for game in next(iter(results.values()))["games"]:
        table.add_row(game, *(f"{result['games'][game]:.3f}" for result in results.values()))
    yield table
    kinds = ("failures", "warnings")
    remarks = [(track, r) for kind in kinds for track in results for r in results[track][kind]]
    logs: list[list[str]] = []
    for track, run in remarks:
        yield f"{run['game']} ({track}, seed {run['seed']}), {run['verdict']}: {run['detail']}"
        if (log := run["log_tail"]) and log not in logs:
            logs.append(log)
            yield from (f"    {line}" for line in log if len(logs) <= _LOGS_SHOWN)
    if len(logs) > _LOGS_SHOWN:
        yield "Use --json to see the other logs."
    notes = dict.fromkeys(note for result in results.values() for note in result["notes"])
    yield from map(format_note, notes)
