"""The worker that judges queued submissions, oldest first.

Every operation is one transaction or is safe to repeat, so the worker can be killed at any time.
"""

import os
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluator.documents.errors import Failure, InputError
from evaluator.documents.storage import lock_folder
from evaluator.games import library
from evaluator.grader import hooks, leaderboard, status
from evaluator.grader.folder import GraderFolder
from evaluator.grader.queue import Queue, State, Submission, Team
from evaluator.grader.repository import Commit, GitError
from evaluator.grader.settings import Contest, GraderSettings
from evaluator.judging.evaluation import default_jobs, judge_in_background
from evaluator.judging.folder import EvaluationFolder, EvaluationPlan, remove_folder
from evaluator.judging.results import GameResult
from evaluator.judging.set_up import SetUpFailed, environment_for, set_up
from evaluator.judging.snapshot import SubmissionFiles
from evaluator.judging.summary import EvaluationSummary
from evaluator.limits import sandbox

_VIRTUALENVS_KEPT = 2
# Hidden from submissions, since people keep keys and clones there. Python installs stay visible.
_USER_FOLDERS = ("~", "/home", "/root", "/srv", "/mnt", "/media", "/var/tmp")
_POLL_S = 1.0
_REREAD_S = 3.0

OnProgress = Callable[[str], None]


@dataclass(frozen=True)
class TrackEvaluation:
    """The evaluation of one submission on one track."""

    grader: GraderFolder
    team: Team
    submission: Submission
    contest: Contest
    track: str

    @property
    def folder(self) -> EvaluationFolder:
        return EvaluationFolder(self.grader.evaluation(self.submission.id, self.track))

    def judge(
        self, hidden: tuple[Path, ...] | None, jobs: int | None, on_progress: OnProgress
    ) -> dict[str, Any]:
        """Judge each game and seed that has no result yet. `hidden=None` turns off the sandbox."""
        folder = self.folder
        plan = self._prepare_plan()
        if folder.unfinished():
            on_progress(f"{self.track}: setting up")
            environment = self._prepare_virtualenv()
            set_up(folder, environment, hidden)
            jobs = jobs or default_jobs(plan.rules)
            isolate = hidden is not None
            judging = judge_in_background(folder, environment, jobs, isolate, hidden=hidden or ())
            with judging as all_done:
                while not all_done():
                    done = sum((folder.game(*pair) / "result.json").exists() for pair in plan.pairs)
                    on_progress(f"{self.track}: {done} of {len(plan.pairs)} runs done")
                    time.sleep(0.25)
        summary = EvaluationSummary(folder)
        if summary.missing:
            raise Failure(summary.results[summary.missing[0]].detail)
        return _team_visible_result(summary)

    def _prepare_plan(self) -> EvaluationPlan:
        """Start the evaluation, or resume an interrupted one with its saved copy of the judge."""
        folder, rules = self.folder, self.contest.rules_of(self.track)
        private = {
            name: game.model_copy(update={"engine": str(self.grader.path / game.engine)})
            if game.engine
            else game
            for name, game in self.contest.private_games.items()
        }
        if (folder.path / "evaluation.json").exists():
            plan = folder.record().plan
            if (plan.rules, plan.private_games) == (rules, private):
                return plan
        remove_folder(folder.path)
        folder.claim()
        commit = Commit(self.grader.repository(self.team), self.submission.commit_sha)
        try:
            manifest = commit.check(rules.max_file_mb)
        except InputError as problem:  # The rules have changed since the push.
            raise SetUpFailed(str(problem)) from None
        with tempfile.TemporaryDirectory(dir=folder.path) as export:
            files = SubmissionFiles(Path(export), commit.export(Path(export)), left_out=[])
            plan = EvaluationPlan.of(files, rules, os.path.normpath(manifest.experiment), private)
            return folder.begin(plan, files, commit.sha).plan

    def _prepare_virtualenv(self) -> Path:
        """Create the virtualenv's folder, and delete the team's oldest: each takes gigabytes."""
        environment = environment_for(self.folder.snapshot, self.grader.cache(self.team))
        environment.mkdir(parents=True, exist_ok=True)
        os.utime(environment, follow_symlinks=False)
        others = set(environment.parent.iterdir()) - {environment}
        for old in sorted(others, key=os.path.getmtime, reverse=True)[_VIRTUALENVS_KEPT - 1 :]:
            remove_folder(old)
        return environment


def hidden_from_submissions(grader: GraderFolder, contest: Contest) -> tuple[Path, ...]:
    engines = [grader.path / game.engine for game in contest.private_games.values() if game.engine]
    user_folders = [Path(name).expanduser() for name in _USER_FOLDERS]
    # List the subfolders too, since any of them may be a symlink to another disk.
    folders = [grader.path, *grader.path.iterdir(), *engines, *user_folders]
    return tuple(path for path in folders if path.is_dir() and path.resolve() != Path("/"))


def _team_visible_result(summary: EvaluationSummary) -> dict[str, Any]:
    """Summarise a finished track for the team's status and the leaderboard."""
    plan, overall = summary.record.plan, summary.overall()
    assert overall
    results = summary.results.values()
    public = [result for result in results if result.game not in plan.private_games]
    return {
        **overall["mean"]._asdict(),
        "games": {game: summary.game_score(game).mean for game in plan.weights},
        "failures": [_game_report(run, plan) for run in results if not run.verdict.passed],
        "warnings": [_game_report(r, plan) for r in public if r.verdict.passed and r.detail],
        "notes": list(dict.fromkeys(note for result in public for note in result.notes)),
    }


def _game_report(result: GameResult, plan: EvaluationPlan) -> dict[str, Any]:
    report = {"game": result.game, "seed": result.seed, "verdict": result.verdict}
    if result.game in plan.private_games:  # `detail` or `log_tail` could leak a private game.
        return report | {"detail": "A private game's logs are not shown.", "log_tail": []}
    return report | {"detail": result.detail, "log_tail": result.log_tail}


class Worker:
    def __init__(
        self, folder: GraderFolder, trust: bool, jobs: int | None, log: Callable[[str], None]
    ) -> None:
        self._folder, self._jobs, self._log = folder, jobs, log
        self._settings = folder.settings()
        self._settings_error = ""
        self._settings_read_at = 0.0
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
            while True:
                self._reread_settings()
                with self._folder.transaction() as records:
                    queued = self._queued_submissions(records)
                if due := [entry for entry in queued if entry.not_before <= time.time()]:
                    self._grade(due[0])
                elif until_empty and not queued:
                    return
                else:
                    time.sleep(_POLL_S)

    def _start(self) -> None:
        library.locate()
        self._folder.install_hooks()
        if self._no_sandbox_reason:
            self._log(f"Submissions run without isolation, since {self._no_sandbox_reason}.")
        with self._folder.transaction() as records:
            for interrupted in records.submissions(state=State.RUNNING):
                interrupted.state, interrupted.message = State.QUEUED, ""
                records.save(interrupted)
            self._apply_settings(records, self._settings)

    def _reread_settings(self) -> None:
        """Reload grader.yaml. An invalid edit is logged, and must not stop a running grader."""
        if time.monotonic() < self._settings_read_at + _REREAD_S:
            return
        self._settings_read_at = time.monotonic()
        try:
            if (settings := self._folder.settings()) != self._settings:
                with self._folder.transaction() as records:
                    self._apply_settings(records, settings)
                self._log(f"Reloaded {self._folder.rules_file}.")
            self._settings_error = ""
        except InputError as error:
            if str(error) != self._settings_error:
                self._log(f"{error}\nUntil fixed, new tags are refused and the old settings apply.")
            self._settings_error = str(error)

    def _apply_settings(self, records: Queue, settings: GraderSettings) -> None:
        self._folder.save_round(records, settings)
        self._settings = settings
        for team in records.teams():
            self._publish(records, team)
        for number in records.contests():
            leaderboard.write(self._folder, records, settings, number)

    def _publish(self, records: Queue, team: Team) -> None:
        """Publish a team's status. A missing repository must not block the other teams."""
        try:
            status.publish(self._folder.repository(team), records, team, self._settings)
        except GitError as error:
            self._log(f"Cannot publish the status of {team.name}: {error}")

    def _queued_submissions(self, records: Queue) -> list[Submission]:
        arriving = {pending.team for pending in records.submissions(state=State.ARRIVING)}
        for team in (team for team in records.teams() if team.id in arriving):
            with suppress(GitError):
                if hooks.resolve_arrivals(self._folder.repository(team), records, team):
                    self._publish(records, team)
        return records.submissions(state=State.QUEUED)

    def _grade(self, submission: Submission) -> None:
        with self._folder.transaction() as records:
            team = records.team_of(submission)
            contest = records.contests()[submission.round]
            submission.state = State.RUNNING  # This locks the round's rules.
            records.save(submission)
        label = f"{team.name}, {submission.tag}"

        def on_progress(message: str) -> None:
            self._reread_settings()
            if message != submission.message:
                self._log(f"{label}: {message}")
                self._set_state(team, submission, State.RUNNING, message)

        try:
            tracks = self._judge_tracks(team, submission, contest, on_progress)
        except SetUpFailed as failure:
            self._give_up(team, submission, State.FAILED, str(failure))
            self._log(f"{label}: {failure}")
        except Exception as error:
            self._log(f"{label}: {error if isinstance(error, Failure) else traceback.format_exc()}")
            self._handle_internal_error(team, submission)
            self._log(f"{label}: {submission.message}")
        else:
            submission.tracks = tracks
            self._set_state(team, submission, State.SCORED, "")
            scores = (f"{track} {result['value']:.3f}" for track, result in tracks.items())
            self._log(f"{label}: scored {', '.join(scores)}")

    def _judge_tracks(
        self, team: Team, submission: Submission, contest: Contest, on_progress: OnProgress
    ) -> dict[str, dict[str, object]]:
        hidden: tuple[Path, ...] | None = None
        if not self._no_sandbox_reason:
            hidden = hidden_from_submissions(self._folder, contest)
            hidden += hidden_from_submissions(self._folder, self._settings)
        contest = contest.for_debugging() if submission.debug else contest
        runs = [TrackEvaluation(self._folder, team, submission, contest, t) for t in contest.tracks]
        return {run.track: run.judge(hidden, self._jobs, on_progress) for run in runs}

    def _handle_internal_error(self, team: Team, submission: Submission) -> None:
        """Retry later, or give up. The team is not told the cause: it may reveal a private game."""
        submission.faults += 1
        if submission.faults <= self._settings.retries:
            submission.not_before = time.time() + self._settings.retry_delay
            self._set_state(team, submission, State.QUEUED, "The grader failed, and will retry.")
        else:
            self._give_up(team, submission, State.FAULT, "The grader failed on every attempt.")

    def _give_up(self, team: Team, submission: Submission, state: State, message: str) -> None:
        if submission.tracks:
            state = State.SCORED
            message = f"The retry failed, so the earlier score is kept. {message}"
        elif state is State.FAULT:
            submission.charged = False
            message = f"{message} No quota was used."
        self._set_state(team, submission, state, message)

    def _set_state(self, team: Team, submission: Submission, state: State, message: str) -> None:
        submission.state, submission.message = state, message
        with self._folder.transaction() as records:
            records.save(submission)
        with self._folder.transaction() as records:
            self._publish(records, team)
            if state is not State.RUNNING:
                leaderboard.write(self._folder, records, self._settings, submission.round)
