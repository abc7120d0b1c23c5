"""Judge one submission on one track, and say what its team may see of the result."""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluator.documents.errors import Failure, InputError
from evaluator.grader.commit import Commit
from evaluator.grader.folder import GraderFolder
from evaluator.grader.queue import Submission, Team
from evaluator.grader.settings import Contest
from evaluator.judging.evaluation import default_jobs, judge_in_background
from evaluator.judging.folder import EvaluationFolder, EvaluationPlan, remove_folder
from evaluator.judging.results import GameResult
from evaluator.judging.set_up import SetUpFailed, environment_for, set_up
from evaluator.judging.snapshot import SubmissionFiles
from evaluator.judging.summary import EvaluationSummary

_ENVIRONMENTS_KEPT = 2
# Where people keep keys and clones. A Python that lies in one of these is still shown.
_PERSONAL = ("~", "/home", "/root", "/srv", "/mnt", "/media", "/var/tmp")


@dataclass(frozen=True)
class Grading:
    grader: GraderFolder
    team: Team
    submission: Submission
    contest: Contest
    track: str

    @property
    def folder(self) -> EvaluationFolder:
        return EvaluationFolder(self.grader.evaluation(self.submission.id, self.track))

    def judge(
        self, hidden: tuple[Path, ...] | None, jobs: int | None, tick: Callable[[str], None]
    ) -> dict[str, Any]:
        """Judge the games that have no result. With `hidden` None, nothing is isolated."""
        folder = self.folder
        plan = self._begun()
        if folder.unfinished():
            tick(f"{self.track}: setting up")
            environment = self._environment()
            set_up(folder, environment, hidden)
            jobs, isolate = jobs or default_jobs(plan.rules), hidden is not None
            with judge_in_background(
                folder, environment, jobs, isolate, hidden=hidden or ()
            ) as all_done:
                while not all_done():
                    done = sum((folder.game(*pair) / "result.json").exists() for pair in plan.pairs)
                    tick(f"{self.track}: {done} of {len(plan.pairs)} runs judged")
                    time.sleep(0.25)
        summary = EvaluationSummary(folder)
        if summary.missing:
            raise Failure(summary.results[summary.missing[0]].detail)
        return _for_the_team(summary)

    def _begun(self) -> EvaluationPlan:
        """The evaluation's plan. One that was interrupted goes on, with the judge it began with."""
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
        except InputError as problem:  # The rules have changed since it was pushed.
            raise SetUpFailed(str(problem)) from None
        with tempfile.TemporaryDirectory(dir=folder.path) as export:
            files = SubmissionFiles(Path(export), commit.export(Path(export)), left_out=[])
            plan = EvaluationPlan.of(files, rules, os.path.normpath(manifest.experiment), private)
            return folder.begin(plan, files, commit.sha).plan

    def _environment(self) -> Path:
        """Each takes gigabytes, so only a team's latest few are kept."""
        environment = environment_for(self.folder.snapshot, self.grader.cache(self.team))
        environment.mkdir(parents=True, exist_ok=True)
        os.utime(environment, follow_symlinks=False)
        others = set(environment.parent.iterdir()) - {environment}
        for old in sorted(others, key=os.path.getmtime, reverse=True)[_ENVIRONMENTS_KEPT - 1 :]:
            remove_folder(old)
        return environment


def hidden_from_submissions(grader: GraderFolder, contest: Contest) -> tuple[Path, ...]:
    engines = [grader.path / game.engine for game in contest.private_games.values() if game.engine]
    personal = [Path(name).expanduser() for name in _PERSONAL]
    # Any of the grader's own folders may be a link to another disk.
    folders = [grader.path, *grader.path.iterdir(), *engines, *personal]
    return tuple(path for path in folders if path.is_dir() and path.resolve() != Path("/"))


def _for_the_team(summary: EvaluationSummary) -> dict[str, Any]:
    """A finished track, for the team's status and the leaderboard."""
    plan, overall = summary.record.plan, summary.overall()
    assert overall
    results = summary.results.values()
    public = [result for result in results if result.game not in plan.private_games]
    return {
        **overall["mean"]._asdict(),
        "games": {game: summary.game_score(game).mean for game in plan.weights},
        "failures": [_remark(each, plan) for each in results if not each.verdict.passed],
        "warnings": [_remark(each, plan) for each in public if each.verdict.passed and each.detail],
        "notes": list(dict.fromkeys(note for result in public for note in result.notes)),
    }


def _remark(result: GameResult, plan: EvaluationPlan) -> dict[str, Any]:
    remark = {"game": result.game, "seed": result.seed, "verdict": result.verdict}
    if result.game in plan.private_games:  # An agent could write what it saw into either.
        return remark | {"detail": "A private game's logs are not shown.", "log_tail": []}
    return remark | {"detail": result.detail, "log_tail": result.log_tail}
