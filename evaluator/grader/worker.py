"""Work the queue, oldest submission first.

Every step is either one transaction or safe to repeat, so the worker can be killed anywhere.
"""

import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from evaluator.documents.errors import Failure, InputError
from evaluator.documents.storage import lock_folder
from evaluator.games import library
from evaluator.grader import admission, leaderboard, rounds, status
from evaluator.grader.folder import GraderFolder
from evaluator.grader.grading import Grading, hidden_from_submissions
from evaluator.grader.queue import Queue, State, Submission, Team
from evaluator.grader.repository import GitError
from evaluator.grader.settings import Contest, GraderSettings
from evaluator.judging.set_up import SetUpFailed
from evaluator.limits import sandbox

_POLL_S = 1.0
_REREAD_S = 3.0


class Worker:
    def __init__(
        self, folder: GraderFolder, trusting: bool, jobs: int | None, say: Callable[[str], None]
    ) -> None:
        self._folder, self._jobs, self._say = folder, jobs, say
        self._settings, self._complaint, self._read_at = folder.settings(), "", 0.0
        self._unguarded = sandbox.why_unavailable()
        if self._unguarded and not trusting:
            raise Failure(
                f"Submissions cannot be isolated here, since {self._unguarded}. They could read "
                "and change the queue, the results and each other. Mend that, or if you trust "
                "every team with this account, add --trust-submissions."
            )

    def work(self, until_empty: bool) -> None:
        with lock_folder(self._folder.path, "another grader is working this queue"):
            self._start()
            self._say(f"Working the queue. The leaderboard is {self._folder.public}/index.html")
            while True:
                self._reread_settings()
                with self._folder.transaction() as records:
                    waiting = self._waiting(records)
                if due := [each for each in waiting if each.not_before <= time.time()]:
                    self._grade(due[0])
                elif until_empty and not waiting:
                    return
                else:
                    time.sleep(_POLL_S)

    def _start(self) -> None:
        library.locate()
        self._folder.install_hooks()
        if self._unguarded:
            self._say(f"Submissions are trusted, and not isolated, since {self._unguarded}.")
        with self._folder.transaction() as records:
            for interrupted in records.submissions(state=State.RUNNING):
                interrupted.state, interrupted.message = State.QUEUED, ""
                records.save(interrupted)
            self._adopt(records, self._settings)

    def _reread_settings(self) -> None:
        """A slip in an edit must not stop a grader that has been running for days."""
        if time.monotonic() < self._read_at + _REREAD_S:
            return
        self._read_at = time.monotonic()
        try:
            if (settings := self._folder.settings()) != self._settings:
                with self._folder.transaction() as records:
                    self._adopt(records, settings)
                self._say(f"Read the changes in {self._folder.rules_file}.")
            self._complaint = ""
        except InputError as error:
            if str(error) != self._complaint:
                self._say(f"{error}\nUntil then tags are refused, and the queue goes on as it was.")
            self._complaint = str(error)

    def _adopt(self, records: Queue, settings: GraderSettings) -> None:
        rounds.adopt(self._folder, records, settings)
        self._settings = settings
        for team in records.teams():
            self._publish(records, team)
        for number in records.contests():
            leaderboard.write(self._folder, records, settings, number)

    def _publish(self, records: Queue, team: Team) -> None:
        """One team's lost repository must not hold up the others."""
        try:
            status.publish(self._folder.repository(team), records, team, self._settings)
        except GitError as error:
            self._say(f"{team.name} cannot be shown its status: {error}")

    def _waiting(self, records: Queue) -> list[Submission]:
        arriving = {each.team for each in records.submissions(state=State.ARRIVING)}
        for team in (team for team in records.teams() if team.id in arriving):
            with suppress(GitError):
                if admission.settle(self._folder.repository(team), records, team):
                    self._publish(records, team)
        return records.submissions(state=State.QUEUED)

    def _grade(self, submission: Submission) -> None:
        with self._folder.transaction() as records:
            (team,) = [team for team in records.teams() if team.id == submission.team]
            contest = records.contests()[submission.round]
            submission.state = State.RUNNING  # From here on, the round's contest is fixed.
            records.save(submission)
        label = f"{team.name}, {submission.tag}"

        def tick(message: str) -> None:
            self._reread_settings()
            if message != submission.message:
                self._say(f"{label}: {message}")
                self._record(team, submission, State.RUNNING, message)

        try:
            tracks = self._judged(team, submission, contest, tick)
        except SetUpFailed as failure:
            self._give_up(team, submission, State.FAILED, str(failure))
            self._say(f"{label}: {failure}")
        except Exception as error:
            self._say(f"{label}: {error if isinstance(error, Failure) else traceback.format_exc()}")
            self._own_fault(team, submission)
            self._say(f"{label}: {submission.message}")
        else:
            submission.tracks = tracks
            self._record(team, submission, State.SCORED, "")
            scores = (f"{track} {result['value']:.3f}" for track, result in tracks.items())
            self._say(f"{label}: scored {', '.join(scores)}")

    def _judged(
        self, team: Team, submission: Submission, contest: Contest, tick: Callable[[str], None]
    ) -> dict[str, dict[str, object]]:
        hidden: tuple[Path, ...] | None = None
        if not self._unguarded:
            hidden = hidden_from_submissions(self._folder, contest)
            hidden += hidden_from_submissions(self._folder, self._settings)
        contest = contest.for_debugging() if submission.debug else contest
        gradings = [Grading(self._folder, team, submission, contest, t) for t in contest.tracks]
        return {each.track: each.judge(hidden, self._jobs, tick) for each in gradings}

    def _own_fault(self, team: Team, submission: Submission) -> None:
        """The cause is for the organiser alone: it may speak of a private game."""
        submission.faults += 1
        if submission.faults <= self._settings.retries:
            submission.not_before = time.time() + self._settings.retry_delay
            self._record(team, submission, State.QUEUED, "The grader failed, and will try again.")
        else:
            self._give_up(team, submission, State.FAULT, "The grader failed each time it tried.")

    def _give_up(self, team: Team, submission: Submission, state: State, why: str) -> None:
        if submission.tracks:
            state, why = State.SCORED, f"Its earlier score stands, since the retry failed. {why}"
        elif state is State.FAULT:
            submission.charged, why = False, f"{why} This cost no quota."
        self._record(team, submission, state, why)

    def _record(self, team: Team, submission: Submission, state: State, message: str) -> None:
        submission.state, submission.message = state, message
        with self._folder.transaction() as records:
            records.save(submission)
        with self._folder.transaction() as records:
            self._publish(records, team)
            if state is not State.RUNNING:
                leaderboard.write(self._folder, records, self._settings, submission.round)
