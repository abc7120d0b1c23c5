"""Submissions in words and tables: a team's own, or a grader's whole queue."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from rich.table import Table

from evaluator.grader.folder import GraderFolder
from evaluator.grader.queue import Submission, Team, failed_games
from evaluator.grader.quota import Quota, format_time
from evaluator.grader.status import shown
from evaluator.scoring.aggregates import Interval
from procgen_kit.reports.tables import games_table, words_table

_LOGS_SHOWN = 3


def status_report(status: dict[str, Any], tag: str | None) -> Iterator[Table | str]:
    """All the submissions, and `tag` or the latest in full."""
    submissions = status["submissions"]
    where = f"{status['title']}, round {status['round']}"
    yield f"{status['team']}, in {where}. Last changed {format_time(status['updated'])}."
    yield Quota(**status["quota"]).describe(time.time()) + "\n"
    if not submissions:
        yield "Nothing has been submitted yet."
        return
    yield _overview(submissions, "round")
    yield from _in_full(next((s for s in submissions if s["tag"] == tag), submissions[-1]))


def queue_report(
    folder: GraderFolder, teams: Sequence[Team], submissions: Sequence[Submission]
) -> Iterator[Table | str]:
    table, names = words_table("team", "remote"), {team.id: team.name for team in teams}
    for team in teams:
        table.add_row(team.name, str(folder.repository(team).path))
    yield from (table, "")
    rows = [shown(each) | {"team": names[each.team]} for each in submissions]
    yield _overview(rows, "id", "round", "team")


def _overview(submissions: list[dict[str, Any]], *first: str) -> Table:
    tracks = list(dict.fromkeys(track for each in submissions for track in each["tracks"]))
    table = words_table(*first, "tag", "commit", "pushed", "state", *tracks)
    for each in submissions:
        results = each["tracks"]
        failed = len(failed_games(results))
        state = each["state"] + f", {failed} failed" * bool(failed) + ", debug" * each["debug"]
        table.add_row(
            *(str(each[key]) for key in first),
            *(each["tag"], each["commit"][:10], format_time(each["pushed"]), state),
            *(f"{_interval(results[t]):.3f}" if t in results else "-" for t in tracks),
        )
    return table


def _interval(result: dict[str, Any]) -> Interval:
    return Interval(result["value"], result["low"], result["high"])


def _in_full(submission: dict[str, Any]) -> Iterator[Table | str]:
    results = submission["tracks"]
    yield f"\n{submission['tag']}: {submission['state']}. {submission['message']}".rstrip()
    if not results:
        return
    table = games_table(*results)
    for game in next(iter(results.values()))["games"]:
        table.add_row(game, *(f"{result['games'][game]:.3f}" for result in results.values()))
    yield table
    kinds = ("failures", "warnings")
    remarks = [
        (t, each) for kind in kinds for t, result in results.items() for each in result[kind]
    ]
    logs: list[list[str]] = []
    for track, each in remarks:
        yield f"{each['game']} ({track}, seed {each['seed']}), {each['verdict']}: {each['detail']}"
        if (log := each["log_tail"]) and log not in logs:
            logs.append(log)
            yield from (f"    {line}" for line in log if len(logs) <= _LOGS_SHOWN)
    if len(logs) > _LOGS_SHOWN:
        yield "--json has the other logs."
    notes = dict.fromkeys(note for result in results.values() for note in result["notes"])
    yield from (f"Note: {note}" for note in notes)
