"""Work the queue, oldest submission first.

Every step is either one transaction or safe to repeat, so the worker can be killed anywhere.
"""

import time
import traceback
from collections.abc import Callable
from pathlib import Path

from evaluator.documents.errors import Failure, InputError
from evaluator.documents.storing import held
from evaluator.games import library
from evaluator.grader import admission, leaderboard, status
from evaluator.grader.folder import GraderFolder
from evaluator.grader.grading import Grading, hidden_from_submissions
from evaluator.grader.queue import Queue, State, Submission, Team
from evaluator.grader.settings import Contest, GraderSettings
from evaluator.judging.setting_up import SetUpFailed
from evaluator.limits import sandbox

_POLL_S = 1.0


class Worker:
    def __init__(
        self, folder: GraderFolder, trusting: bool, jobs: int | None, say: Callable[[str], None]
    ) -> None:
        self._folder, self._jobs, self._say = folder, jobs, say
        self._settings, self._complaint = folder.settings(), ""
        self._unguarded = sandbox.why_unavailable()
        if self._unguarded and not trusting:
            raise Failure(
                f"Submissions cannot be isolated here, since {self._unguarded}. They could read "
                "and change the queue, the results and each other. Mend that, or if you trust "
                "every team with this account, add --trust-submissions."
            )

    def work(self, until_empty: bool) -> None:
        with held(self._folder.path, "another grader is working this queue"):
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
        try:
            if (settings := self._folder.settings()) != self._settings:
                with self._folder.transaction() as records:
                    self._adopt(records, settings)
                self._say(f"Read the changes in {self._folder.rules_file}.")
            self._complaint = ""
        except InputError as error:
            if str(error) != self._complaint:
                self._say(f"{error}\nGoing on with the rules as they were.")
            self._complaint = str(error)

    def _adopt(self, records: Queue, settings: GraderSettings) -> None:
        self._check(records, settings)
        records.save_contest(settings.round, settings.contest)
        self._settings = settings
        for team in records.teams():
            status.publish(self._folder.repository(team), records, team, settings)
        for number in records.contests():
            leaderboard.write(self._folder, records, settings, number)

    def _check(self, records: Queue, settings: GraderSettings) -> None:
        path, fixed = self._folder.rules_file, records.contests().get(settings.round)
        scored = any(s.tracks for s in records.submissions(round=settings.round, debug=False))
        if fixed and scored and (changed := settings.differences(fixed)):
            raise InputError(
                f"{path}: {', '.join(changed)} changed, and round {settings.round} has scores by "
                "the old rules. Put that back, or raise `round` to start a new one."
            )
        for name, game in settings.private_games.items():
            packages = [self._folder.path / (game.engine or "") / p for p in ("procgen", "gym3")]
            if game.engine and not all(map(Path.is_dir, packages)):
                raise InputError(
                    f"{path}: private_games.{name}.engine is {game.engine!r}. Name a folder that "
                    "holds your `procgen` package and `gym3`."
                )

    def _waiting(self, records: Queue) -> list[Submission]:
        arriving = {each.team for each in records.submissions(state=State.ARRIVING)}
        for team in (team for team in records.teams() if team.id in arriving):
            if admission.settle(self._folder.repository(team), records, team):
                status.publish(self._folder.repository(team), records, team, self._settings)
        return records.submissions(state=State.QUEUED)

    def _grade(self, submission: Submission) -> None:
        with self._folder.transaction() as records:
            (team,) = [team for team in records.teams() if team.id == submission.team]
            if submission.round not in records.contests():  # It ended before any was judged.
                records.save_contest(submission.round, self._settings.contest)
            contest = records.contests()[submission.round]
        label = f"{team.name}, {submission.tag}"

        def tick(message: str) -> None:
            if message != submission.message:
                self._say(f"{label}: {message}")
                self._record(team, submission, State.RUNNING, message)

        try:
            tracks = self._judged(team, submission, contest, tick)
        except SetUpFailed as failure:
            self._record(team, submission, State.FAILED, str(failure))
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
            submission.charged = False
            message = "The grader failed each time that it tried. This cost no quota."
            self._record(team, submission, State.FAULT, message)

    def _record(self, team: Team, submission: Submission, state: State, message: str) -> None:
        submission.state, submission.message = state, message
        with self._folder.transaction() as records:
            records.save(submission)
        with self._folder.transaction() as records:
            status.publish(self._folder.repository(team), records, team, self._settings)
            if state is not State.RUNNING:
                leaderboard.write(self._folder, records, self._settings, submission.round)
