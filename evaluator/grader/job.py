"""Judge one submission on all of its tracks, in a thread. This never touches the database."""

import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evaluator.documents.errors import Failure, InputError
from evaluator.games.settings import PrivateGame
from evaluator.grader.database import Submission, Team
from evaluator.grader.folder import GraderFolder
from evaluator.grader.repository import Commit
from evaluator.grader.settings import Contest
from evaluator.grader.turns import FairSemaphore
from evaluator.judging.evaluation import TaskExecutor, judge_in_background
from evaluator.judging.folder import EVALUATION, EvaluationFolder, EvaluationPlan
from evaluator.judging.isolation import Isolation
from evaluator.judging.results import GameResult
from evaluator.judging.set_up import SetUpFailed, SetUpTask, environment_for, set_up
from evaluator.judging.snapshot import SubmissionFiles
from evaluator.judging.summary import EvaluationSummary
from evaluator.judging.task import GameTask
from evaluator.limits.capacity import count_cpus
from evaluator.limits.files import remove_folder
from evaluator.limits.process import Cancelled
from evaluator.rules.rules import Rules

_VIRTUALENVS_KEPT = 2


class CommitRefused(Failure):
    """The commit fails a check that has changed since its push. None of its code has run."""


class RepeatedSetUpFailed(SetUpFailed):
    """A set-up that had succeeded failed when it ran again, as it does while a network is down."""


@dataclass(frozen=True)
class Machines:
    """Where runs are judged: on this host, or on a cluster. Set-up always runs on this host."""

    executor: TaskExecutor
    capacity: Callable[[Rules], int]
    """Returns the number of runs that can be judged at once."""
    hidden: tuple[Path, ...] = ()
    """Paths on this host that would let a submission control the cluster."""
    runs: FairSemaphore = field(default_factory=lambda: FairSemaphore(1))
    set_ups: FairSemaphore = field(default_factory=lambda: FairSemaphore(count_cpus()))


@dataclass
class Job:
    grader: GraderFolder
    machines: Machines
    team: Team
    submission: Submission
    contest: Contest
    secret: str | None
    """The seed of the levels. None draws new levels."""
    isolation: Isolation
    max_kept_mb: float
    progress: str = "starting"
    cancelled: threading.Event = field(default_factory=threading.Event)

    def judge(self) -> dict[str, dict[str, Any]]:
        """Judge each run that has no result yet, and return what the team may see of each track."""
        folders = {track: self._begin_evaluation(track) for track in self.contest.tracks}
        if unfinished := [folder for folder in folders.values() if folder.unfinished()]:
            environment = self._prepare_virtualenv(unfinished[0])
            self._set_up(unfinished, environment)
            self._judge_runs(list(folders.values()), environment)
        summaries = {track: EvaluationSummary(folder) for track, folder in folders.items()}
        for summary in summaries.values():
            if summary.missing:
                game, seed = summary.missing[0]
                result = summary.results.get((game, seed))
                raise Failure(result.detail if result else f"{game}'s result.json is damaged.")
        return {track: _team_visible_result(summary) for track, summary in summaries.items()}

    def _begin_evaluation(self, track: str) -> EvaluationFolder:
        """Start the evaluation, or return the interrupted one if it has the round's rules."""
        folder = EvaluationFolder(self.grader.evaluation(self.submission.id, track))
        rules = self.contest.rules_of(track)
        private = {
            name: game.model_copy(update={"engine": str(self.grader.path / game.engine)})
            if game.engine
            else game
            for name, game in self.contest.private_games.items()
        }
        if (folder.path / "evaluation.json").exists():
            record = folder.record()
            if _is_same_contest(record.plan, rules, private):
                plan = record.plan.model_copy(update={"rules": rules, "private_games": private})
                if plan != record.plan:
                    stored = record.model_copy(update={"plan": plan}).model_dump(mode="json")
                    EVALUATION.write(folder.path / "evaluation.json", stored)
                return folder
        if (folder.path / "games").exists():
            folder.path.rename(
                tempfile.mkdtemp(prefix=f"superseded-{track}-", dir=folder.path.parent)
            )
        remove_folder(folder.path)
        folder.claim()
        commit = Commit(self.grader.repository(self.team), self.submission.commit_sha)
        try:
            manifest = commit.check(rules.max_file_mb)
        except InputError as problem:
            raise CommitRefused(str(problem)) from None
        with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
            export = Path(scratch, self.team.folder)
            files = SubmissionFiles(export, commit.export(export), left_out=[])
            experiment = os.path.normpath(manifest.experiments[track])
            plan = EvaluationPlan.of(files, rules, experiment, private)
            folder.begin(plan, files, commit.sha, self.secret)
        return folder

    def _prepare_virtualenv(self, folder: EvaluationFolder) -> Path:
        """Create the virtualenv's folder, and delete the team's oldest: each takes gigabytes."""
        environment = environment_for(folder.snapshot, self.grader.cache(self.team))
        environment.mkdir(parents=True, exist_ok=True)
        os.utime(environment, follow_symlinks=False)
        others = set(environment.parent.iterdir()) - {environment}
        for old in sorted(others, key=os.path.getmtime, reverse=True)[_VIRTUALENVS_KEPT - 1 :]:
            remove_folder(old)
        return environment

    def _set_up(self, folders: list[EvaluationFolder], environment: Path) -> None:
        """Set-up counts as a run, so on a host with room for one run it slows no timed run."""
        self.progress = "waiting to set up"
        turn = self.team.id, self.cancelled
        with self.machines.set_ups.turn(*turn), self.machines.runs.turn(*turn):
            self.progress = "setting up"
            jobs = min(self.machines.runs.capacity, self.machines.set_ups.capacity)
            for folder in folders:
                folder.copy_judge()
                try:
                    set_up(SetUpTask(folder, environment, self.isolation, jobs), self.cancelled)
                except SetUpFailed as failure:
                    if any((each.path / "games").exists() for each in folders):
                        raise RepeatedSetUpFailed(str(failure)) from None
                    raise

    def _judge_runs(self, folders: list[EvaluationFolder], environment: Path) -> None:
        runs = [each.game(*pair) for each in folders for pair in each.record().plan.pairs]
        jobs = self.machines.capacity(self.contest.rules)
        with ExitStack() as stack:
            checks = []
            for folder in folders:
                record = folder.record()
                tasks = [
                    GameTask(
                        folder,
                        record,
                        game,
                        seed,
                        environment,
                        jobs,
                        isolation=self.isolation,
                        set_up_isolated=not self.isolation.why_absent(),
                        max_kept_mb=self.max_kept_mb,
                    )
                    for game, seed in folder.unfinished()
                ]
                judging = judge_in_background(tasks, jobs, self._judge_in_turn)
                checks.append(stack.enter_context(judging))
            while not all(all_done() for all_done in checks):
                done = sum((run / "result.json").exists() for run in runs)
                self.progress = f"{done} of {len(runs)} runs done"
                if self.cancelled.wait(0.25):
                    raise Cancelled

    def _judge_in_turn(self, task: GameTask, cancelled: threading.Event) -> None:
        with self.machines.runs.turn(self.team.id, cancelled):
            # Every run gets the same share of a host's CPUs, however many others are running.
            jobs = self.machines.capacity(task.rules)
            self.machines.executor(replace(task, jobs=jobs), cancelled)


def _is_same_contest(plan: EvaluationPlan, rules: Rules, private: dict[str, PrivateGame]) -> bool:
    """An engine's path changes if the grader is moved, and `max_disk_gb` if its disk is."""
    before, after = (
        [each.model_dump(exclude={"max_disk_gb"})]
        + [(name, games[name].model_dump(exclude={"engine"})) for name in sorted(games)]
        for each, games in ((plan.rules, plan.private_games), (rules, private))
    )
    return before == after


def _team_visible_result(summary: EvaluationSummary) -> dict[str, Any]:
    """Summarise a finished track for the team's status and the leaderboard."""
    plan, overall = summary.record.plan, summary.overall()
    assert overall
    results = summary.results.values()
    public = [result for result in results if result.game not in plan.private_games]
    return {
        **overall["mean"].as_stored(),
        "runs": summary.run_scores(),
        "games": {game: summary.game_score(game).mean for game in plan.weights},
        "failures": [_game_report(run, plan) for run in results if not run.verdict.passed],
        "warnings": [_game_report(r, plan) for r in public if r.verdict.passed and r.detail],
        "judge_versions": sorted(summary.judge_versions()),
        "notes": list(dict.fromkeys(note for result in public for note in result.notes)),
    }


def _game_report(result: GameResult, plan: EvaluationPlan) -> dict[str, Any]:
    report = {"game": result.game, "seed": result.seed, "verdict": result.verdict}
    if result.game in plan.private_games:  # `detail` or `log_tail` could leak a private game.
        return report | {"detail": "A private game's logs are not shown.", "log_tail": []}
    return report | {"detail": result.detail, "log_tail": result.log_tail}
