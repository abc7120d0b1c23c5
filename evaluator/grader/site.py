"""Keep the grader's static pages up to date: each submission's, each team's and the leaderboards.

A submission has a public page, and one with its logs among its team's pages. Neither shows more of
a private game than its score and verdict, and only the organiser sees an unreleased final.
"""

import fcntl
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from evaluator.documents.errors import InputError
from evaluator.grader import leaderboard, status
from evaluator.grader.database import State, Submission, Team
from evaluator.grader.folder import GraderFolder
from evaluator.grader.settings import GraderSettings
from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.summary import EvaluationSummary
from evaluator.pages.evaluation import EvaluationView
from evaluator.pages.templates import write_page
from evaluator.rules.rules import TRACKS


def write_changed_pages(
    folder: GraderFolder,
    settings: GraderSettings,
    and_running: bool = False,
    warn: Callable[[str], None] = lambda line: print(line, file=sys.stderr),
) -> None:
    """Write the pages that the database marks as changed, and optionally all running ones.

    A submission's or team's page that fails stays marked, and holds up no other page.
    """
    with (folder.path / ".pages-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # An older view must not overwrite a newer one.
        with folder.transaction() as records:
            changes = records.changes()
            running = records.submissions(state=State.RUNNING, final=None) if and_running else []
            if not (changes.last_id or running):
                return
            teams = {team.id: team for team in records.teams()}
            finals = records.finals()
            statuses = {i: status.team_status(records, teams[i], settings) for i in changes.teams}
        failures: dict[tuple[int, int | None], Exception] = {}
        for entry in {each.id: each for each in (*changes.submissions, *running)}.values():
            if entry.state is not State.ARRIVING:
                team = teams[entry.team]
                sites = {folder.public / "submissions": "public", folder.team_page(team): "team"}
                if entry.final and not finals[entry.round].released:
                    sites = {folder.final_board(finals[entry.round]) / "submissions": "organiser"}
                try:
                    _write_submission_pages(folder, settings.title, team, entry, sites)
                except Exception as error:
                    failures[entry.team, entry.id] = error
        for team_id, team_status in statuses.items():
            try:
                _write_team_page(folder, teams[team_id], team_status)
            except Exception as error:
                failures[team_id, None] = error
        with folder.transaction() as records:
            rounds = {entry.round for entry in changes.submissions}
            if any(entry.final for entry in changes.submissions):
                rounds = set(records.contests())  # Every board links to the released finals.
            for number in rounds:
                leaderboard.write(folder, records, settings, number)
            records.clear_changes(changes.last_id)
            for ids in failures:
                records.mark_changed(*ids)
    if failures:
        first = next(iter(failures.values()))
        warn(f"A page cannot be written, and `grader run` will retry: {first}")


def _write_team_page(folder: GraderFolder, team: Team, team_status: dict[str, Any]) -> None:
    quota = status.describe_quota(team_status, time.time())
    page = folder.team_page(team)
    write_page(page / "index.html", "grader/team.html", status=team_status, quota=quota)
    (page.parent / "index.html").touch()  # Most web servers then do not list the teams' tokens.


def _write_submission_pages(
    folder: GraderFolder, title: str, team: Team, submission: Submission, sites: dict[Path, str]
) -> None:
    """`sites` maps each folder that gets a page to who can read it."""
    pages = {site / str(submission.id): reader for site, reader in sites.items()}
    evaluations = dict(_evaluation_views(folder, submission, list(pages)))
    for directory, reader in pages.items():
        write_page(
            directory / "index.html",
            "grader/submission.html",
            title=title,
            team=team.name,
            submission=submission,
            tracks=[
                track for track in TRACKS if track in evaluations or track in submission.tracks
            ],
            evaluations=evaluations,
            reader=reader,
            updated=time.time(),
        )


def _evaluation_views(
    folder: GraderFolder, submission: Submission, pages: list[Path]
) -> Iterator[tuple[str, EvaluationView]]:
    """Yield each track that has begun, and copy its videos to the folders of the `pages`."""

    def publish_video(video: Path) -> str:
        run, evaluation = video.parents[1], video.parents[3]
        name = f"{evaluation.name}-{run.name}-{video.name}"
        for copy in (page / name for page in pages):
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not copy.exists() or copy.stat().st_mtime < video.stat().st_mtime:
                shutil.copyfile(video, copy)
        return name

    for track in TRACKS:
        with suppress(InputError):  # The track has not begun, or its folder has been deleted.
            summary = EvaluationSummary(EvaluationFolder(folder.evaluation(submission.id, track)))
            view = EvaluationView.of(summary, publish_video)
            for game in view.games if submission.state is not State.RUNNING else ():
                game.progress = {}  # Left by a run that was interrupted.
            yield track, view
