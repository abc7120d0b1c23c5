"""What is to be judged: a submission's files and one of its experiments, under some rules."""

import difflib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.text import display_path
from evaluator.games.settings import GameSettings
from evaluator.judging.digests import digest_of
from evaluator.judging.folder import CodeIdentity, EvaluationPlan
from evaluator.judging.isolation import Isolation
from evaluator.judging.snapshot import SubmissionFiles, commit_of, select_files
from evaluator.limits.sandbox import extra_paths
from evaluator.rules.manifest import read_manifest
from evaluator.rules.rules import Rules
from procgen_kit.evaluation.trust import git_sandbox_for
from procgen_kit.experiment.file import extended_files, read_experiment, with_overrides
from procgen_kit.experiment.judged import judged_settings, overridden_settings, without_time_limits
from procgen_kit.experiment.used_code import used_file_digests, uses_the_kit


@dataclass(frozen=True)
class Candidate:
    files: SubmissionFiles
    plan: EvaluationPlan
    commit: str | None
    experiment: Document
    """The experiment as it will be trained. It is empty unless the agent is built on the kit."""
    file_digests: dict[str, str]
    """The files that can affect a run."""
    notes: list[str]

    @property
    def outside_data(self) -> tuple[Path, ...]:
        """The files and folders that the experiment or its code names, but a snapshot lacks."""
        return tuple(filter(Path.is_absolute, map(Path, self.file_digests)))

    @classmethod
    def read(
        cls,
        submission: Path,
        rules: Rules,
        file: Path | None,
        overrides: Sequence[str] = (),
        isolation: Isolation | None = None,
    ) -> "Candidate":
        """Plan the evaluation of `file`, or of the track's experiment in aicrowd.json.

        `isolation` is needed only for another person's folder.
        """
        git_sandbox = git_sandbox_for(submission, isolation) if isolation else []
        files = _checked_files(submission, rules.max_file_mb, git_sandbox)
        path = _experiment_path(file, files, rules.track)
        notes = list(files.left_out)
        document = Document({}, str(path))
        if uses_the_kit(submission):
            _, name, written = read_experiment(display_path(submission / path))
            document = with_overrides(written, overrides)
            game = GameSettings.by_rules(rules, rules.games[0], training=True)
            notes += overridden_settings(document, game)
            if not rules.time_limits:
                document = without_time_limits(document, rules)
            if document.data != written.data:
                text = yaml.safe_dump({name: document.data}, sort_keys=False)
                files = files.rewriting(path, text.encode())
        # Hash every byte before the identity. Taking the snapshot checks that hash, and so refuses
        # an edit that is saved in between.
        plan = EvaluationPlan.of(files, rules, str(path))
        digests = used_file_digests(files, document, outside_data=not git_sandbox)
        identity = CodeIdentity(
            experiment=digest_of(judged_settings(document) or str(path)),
            code=digest_of([digests, *map(str, extra_paths())]),
        )
        plan = plan.model_copy(update={"identity": identity, "overrides": tuple(overrides)})
        return cls(files, plan, commit_of(submission, git_sandbox), document, digests, notes)


def _checked_files(submission: Path, max_mb: float, git_sandbox: Sequence[str]) -> SubmissionFiles:
    script = submission / "run.sh"
    if not script.is_file():
        raise InputError(f"{display_path(submission)}: no run.sh here. Name a submission's folder.")
    files = select_files(submission, max_mb, git_sandbox)
    if not {Path(script.name), Path(os.path.relpath(script.resolve(), submission))} <= {
        *files.names
    }:
        raise InputError(
            f"{display_path(script)}: would be left out of the snapshot. Make it a plain file of "
            f"under {max_mb:g} MB."
        )
    if b"\r\n" in script.read_bytes():
        raise InputError(f"{display_path(script)}: has Windows line endings. Save it with LF.")
    return files


def _experiment_path(given: Path | None, files: SubmissionFiles, track: str) -> Path:
    """Return the experiment's path relative to the submission. Only kit-based agents need one."""

    def require_in_snapshot(path: Path, shown: object) -> None:
        if not path.exists():
            by_stem = {name.stem: name for name in files.names if name.suffix == ".yaml"}
            close = difflib.get_close_matches(path.stem, by_stem, n=1)
            hint = f"Did you mean {by_stem[close[0]]}?" if close else "Check the path."
            raise InputError(f"{shown}: no such file among the submission's files. {hint}")
        if Path(os.path.relpath(path, files.root)) not in files.names:
            raise InputError(
                f"{shown}: not among the submission's files. "
                f"The experiment must be inside {files.root}, and must not be ignored by git."
            )

    named = given or read_manifest(display_path(files.root)).experiments[track]
    path = Path(os.path.normpath(files.root / named))
    if given and given.exists():
        path = given.resolve()
    if given or uses_the_kit(files.root):
        require_in_snapshot(path, named)
    if uses_the_kit(files.root):
        for base in extended_files(display_path(path)):
            require_in_snapshot(base, display_path(base))
    return Path(os.path.relpath(path, files.root))
