"""The worker, which starts queued submissions in turn, and records how each one ends.

Every operation is one transaction or is safe to repeat, so the worker can be killed at any time.
"""

import functools
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from evaluator.documents.errors import Failure, InputError
from evaluator.documents.storage import lock_folder
from evaluator.documents.text import pluralise
from evaluator.games import library
from evaluator.grader import hooks, leaderboard, status
from evaluator.grader.database import Database, State, Submission, Team
from evaluator.grader.disk_space import make_room, runs_that_disk_fits
from evaluator.grader.folder import GraderFolder
from evaluator.grader.job import CommitRefused, Job, Machines, RepeatedSetUpFailed
from evaluator.grader.mirror import Mirrors
from evaluator.grader.repository import GitError
from evaluator.grader.settings import Contest, GraderSettings
from evaluator.grader.site import write_changed_pages
from evaluator.grader.turns import queued_in_turn
from evaluator.judging.attempts import remove_unfinished
from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.isolation import Isolation
from evaluator.judging.set_up import SetUpFailed
from evaluator.limits import sandbox
from evaluator.limits.host import HostShortage, describe_shortage, require_disk_space
from evaluator.rules.rules import TRACKS

_POLL_S = 0.5
_REREAD_S = 3.0
_PAGE_REFRESH_S = 15.0
_MAX_JOBS = 1000

Tracks = dict[str, dict[str, Any]]


def hidden_from_submissions(grader: GraderFolder, *contests: Contest) -> tuple[Path, ...]:
    games = [game for contest in contests for game in contest.private_games.values()]
    engines = [grader.path / game.engine for game in games if game.engine]
    # List the subfolders too, since any of them may be a symlink to another disk.
    subfolders = filter(Path.is_dir, grader.path.iterdir())
    return (grader.path, *subfolders, *engines)


class Worker:
    def __init__(
        self, folder: GraderFolder, machines: Machines, trust: bool, log: Callable[[str], None]
    ) -> None:
        self._folder, self._machines, self._trust, self._log = folder, machines, trust, log
        self._settings = folder.settings()
        self._last_error = dict.fromkeys(("settings", "host", "disk", "pages"), "")
        self._settings_read_at = self._pages_refreshed_at = 0.0
        self._jobs: dict[int, tuple[Job, Future[Tracks]]] = {}
        """Each team's running job. A team has one at most, as its jobs share virtualenvs."""
        self._threads = ThreadPoolExecutor(_MAX_JOBS)
        self._may_have_scratch: dict[int | None, Submission] = {}
        self._no_sandbox_reason = sandbox.why_unavailable()
        if self._no_sandbox_reason and not trust:
            raise Failure(
                f"Submissions cannot be isolated here, since {self._no_sandbox_reason}. They could "
                "read and change the queue, the results and each other. Fix that, or add "
                "--trust-submissions if you trust every team with this user account."
            )

    def work(self, until_empty: bool) -> None:
        with lock_folder(self._folder.path, "another grader is working on this queue"):
            self._start()
            self._log(f"Grader started. The leaderboard is {self._folder.public}/index.html")
            mirrors = Mirrors(self._folder, self._log)
            try:
                if until_empty:
                    mirrors.fetch_all()
                    while self._advance():
                        time.sleep(_POLL_S)
                    if self._last_error["disk"]:
                        raise Failure("Submissions are still queued, since the disk is short.")
                    return
                while True:
                    self._advance_despite_errors(mirrors)
                    time.sleep(_POLL_S)
            finally:
                for job, _ in self._jobs.values():
                    job.cancelled.set()
                self._threads.shutdown()

    def _start(self) -> None:
        library.locate()
        self._folder.install_hooks()
        if self._no_sandbox_reason:
            self._log(f"Submissions run without isolation, since {self._no_sandbox_reason}.")
        with self._folder.transaction() as records:
            for interrupted in records.submissions(state=State.RUNNING, final=None):
                records.set_state(interrupted, State.QUEUED)  # `_apply_settings` publishes it.
            for state in (State.QUEUED, State.CANCELLED):
                begun = [s for s in records.submissions(state=state, final=None) if s.started]
                self._may_have_scratch |= {each.id: each for each in begun}
            for team in records.teams():
                with suppress(GitError):
                    self._folder.configure_repository(team)
            self._apply_settings(records, self._settings)

    def _advance_despite_errors(self, mirrors: Mirrors) -> None:
        """A full disk stops the database too. Running jobs go on, and their results are kept."""
        try:
            mirrors.fetch_in_background(every_s=self._settings.fetch_interval)
            self._advance()
            self._last_error["host"] = ""
        except Exception as error:
            self._log_once("host", f"{_describe(error)} The grader will retry.")

    def _advance(self) -> bool:
        """Record what has happened, and start what can start. Return whether work remains."""
        self._reread_settings()
        for job, future in list(self._jobs.values()):
            if future.done():
                self._finish(job, future)
            else:
                self._record_progress(job)
        self._remove_scratch_of_ended()
        capacity = self._machines.capacity(self._settings.rules)
        if not self._trust:
            capacity = min(capacity, runs_that_disk_fits(self._folder, self._settings.rules) or 1)
        self._machines.runs.capacity = capacity
        with self._folder.transaction(self._publish) as records:
            self._resolve_arrivals(records)
            queued = queued_in_turn(records)
        for entry in queued:
            due = entry.not_before <= time.time() and entry.team not in self._jobs
            if due and len(self._jobs) < capacity:
                if not self._has_disk_space():
                    queued = []
                    break
                self._start_job(entry)
        refresh = time.monotonic() >= self._pages_refreshed_at + _PAGE_REFRESH_S
        if refresh:
            self._pages_refreshed_at = time.monotonic()
        warn = functools.partial(self._log_once, "pages")
        write_changed_pages(self._folder, self._settings, refresh, warn)
        return bool(queued or self._jobs)

    def _has_disk_space(self) -> bool:
        """A disk that is nearly full would fail the whole queue, so the queue waits for room."""
        try:
            if not self._trust:
                in_use = [self._folder.cache(job.team) for job, _ in self._jobs.values()]
                make_room(self._folder, self._settings.rules, in_use)
            require_disk_space(self._folder.evaluations)
        except HostShortage as shortage:
            self._log_once("disk", f"Submissions wait, since {shortage}")
            return False
        self._last_error["disk"] = ""
        return True

    def _reread_settings(self) -> None:
        """Reload grader.yaml. An invalid edit is logged, and must not stop a running grader."""
        if time.monotonic() < self._settings_read_at + _REREAD_S:
            return
        self._settings_read_at = time.monotonic()
        try:
            settings = self._folder.settings()
            if settings != self._settings or self._last_error["settings"]:
                with self._folder.transaction() as records:
                    self._apply_settings(records, settings)
                    round_state = status.describe_round(records, settings)
                self._log(f"Reloaded {self._folder.rules_file}. {round_state}")
            self._last_error["settings"] = ""
        except InputError as error:
            effect = "Until fixed, new tags are refused and the old settings apply."
            self._log_once("settings", f"{error}\n{effect}")

    def _log_once(self, topic: str, line: str) -> None:
        if line != self._last_error[topic]:
            self._log(line)
        self._last_error[topic] = line

    def _apply_settings(self, records: Database, settings: GraderSettings) -> None:
        self._folder.save_round(records, settings)
        self._settings = settings
        for team in records.teams():
            self._publish(records, team)
            records.mark_changed(team.id)
        for number in records.contests():
            leaderboard.write(self._folder, records, settings, number)

    def _publish(self, records: Database, team: Team) -> None:
        """Publish a team's status. A missing repository must not block the other teams."""
        try:
            status.publish(self._folder.repository(team), records, team, self._settings)
        except GitError as error:
            self._log(f"Cannot publish the status of {team.name}: {error}")

    def _resolve_arrivals(self, records: Database) -> None:
        arriving = {pending.team for pending in records.submissions(state=State.ARRIVING)}
        for team in (team for team in records.teams() if team.id in arriving):
            with suppress(GitError):
                hooks.resolve_arrivals(self._folder.repository(team), records, team)

    def _start_job(self, queued: Submission) -> None:
        self._folder.create_closed("evaluations", "cache")
        with self._folder.transaction(self._publish) as records:
            if (submission := records.reread(queued)).state is not State.QUEUED:
                return
            team = records.team_of(submission)
            contest, secret = records.contest_and_secret(submission)
            submission.started = time.time()
            records.set_state(submission, State.RUNNING)  # This locks the round's rules.
            hidden = hidden_from_submissions(self._folder, contest, self._settings)
            job = Job(
                self._folder,
                self._machines,
                team,
                submission,
                contest.for_debugging() if submission.debug else contest,
                None if submission.debug else secret,
                Isolation(
                    required=not self._trust,
                    under_grader=True,
                    hidden=hidden + self._machines.hidden,
                ),
                self._settings.max_kept_mb,
            )
        self._may_have_scratch[submission.id] = submission
        self._jobs[team.id] = job, self._threads.submit(job.judge)

    def _record_progress(self, job: Job) -> None:
        with self._folder.transaction() as records:
            submission, progress = records.reread(job.submission), job.progress
            if submission.state is not State.RUNNING:
                job.cancelled.set()
            elif progress != submission.message:
                submission.message = progress
                records.save(submission)
                self._publish(records, job.team)
                self._log(f"{submission.label(job.team)}: {progress}")

    def _finish(self, job: Job, future: Future[Tracks]) -> None:
        with self._folder.transaction(self._publish) as records:
            submission = records.reread(job.submission)
            if submission.state is State.RUNNING:
                lines = self._set_outcome(records, submission, future)
                (in_round,) = records.submissions(team=submission.team, tag=submission.tag)
                if in_round.state is State.DISQUALIFIED and submission.tracks:
                    records.set_state(submission, State.DISQUALIFIED, in_round.message)
            else:
                lines = ["stopped, since it was cancelled"]
                self._publish(records, job.team)  # The hook that took the request may have died.
        del self._jobs[job.team.id]
        for line in lines:
            self._log(f"{submission.label(job.team)}: {line}")

    def _set_outcome(
        self, records: Database, submission: Submission, future: Future[Tracks]
    ) -> list[str]:
        """Record how the attempt ended, and return the lines for the organiser's log."""
        if not (error := future.exception()):
            submission.tracks = future.result()
            records.set_state(submission, State.SCORED)
            scores = (f"{name} {track['value']:.3f}" for name, track in submission.tracks.items())
            failures = (run for track in submission.tracks.values() for run in track["failures"])
            failed = Counter(run["verdict"] for run in failures)
            counts = (f"{pluralise(count, 'run')}: {verdict}" for verdict, count in failed.items())
            return ["; ".join([f"scored {', '.join(scores)}", *counts])]
        may_retry = submission.faults < self._settings.retries
        worth_retrying = may_retry and isinstance(error, RepeatedSetUpFailed)
        if isinstance(error, SetUpFailed | CommitRefused) and not worth_retrying:
            refund = isinstance(error, CommitRefused)
            records.end_without_score(submission, State.FAILED, str(error), refund)
            return [str(error)]
        # The team is not told the cause, since it may reveal a private game.
        submission.faults += 1
        if may_retry:
            submission.not_before = time.time() + self._settings.retry_delay
            records.set_state(submission, State.QUEUED, "The grader failed, and will retry.")
        else:
            message = "The grader failed on every attempt."
            records.end_without_score(submission, State.FAULT, message, refund=True)
        return [_describe(error), submission.message]

    def _remove_scratch_of_ended(self) -> None:
        """Free the disk of working copies. Any training that `grader retry` could use is kept."""
        if not (idle := [s for s in self._may_have_scratch.values() if s.team not in self._jobs]):
            return
        with self._folder.transaction() as records:
            ended = [s for s in map(records.reread, idle) if s.state is not State.QUEUED]
        for submission in ended:
            del self._may_have_scratch[submission.id]
            may_be_retried = submission.state is not State.CANCELLED
            for track in TRACKS:
                with suppress(Failure, OSError):
                    folder = EvaluationFolder(self._folder.evaluation(submission.id, track))
                    remove_unfinished(folder, keep_progress=may_be_retried)


def _describe(error: BaseException) -> str:
    """Return one line for an error that was foreseen, and otherwise its traceback."""
    cause = str(error) if isinstance(error, Failure) else describe_shortage(error)
    return cause or "".join(traceback.format_exception(error))
