"""What is to be judged: a submission's files and one of its experiments, under some rules."""

import difflib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.text import display_path
from evaluator.games.settings import GameSettings
from evaluator.judging.digests import code_digest, digest_of
from evaluator.judging.folder import CodeIdentity, EvaluationPlan, evaluator_files
from evaluator.judging.snapshot import SubmissionFiles, commit_of, select_files
from evaluator.rules.manifest import read_manifest
from evaluator.rules.rules import Rules
from procgen_kit.experiment.file import extended_files, read_experiment, with_overrides
from procgen_kit.experiment.judged import judged_settings, overridden_settings, without_time_limits
from procgen_kit.experiment.used_code import can_affect_training, used_file_digests, uses_the_kit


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

    @classmethod
    def read(
        cls, submission: Path, rules: Rules, file: Path | None, overrides: Sequence[str] = ()
    ) -> "Candidate":
        """Plan the evaluation of `file`, or of the experiment that aicrowd.json names."""
        _check_run_sh(submission / "run.sh")
        files = select_files(submission, rules.max_file_mb)
        path = _experiment_path(file, files)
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
        digests = used_file_digests(files, document)
        identity = CodeIdentity(
            experiment=digest_of(judged_settings(document) or str(path)),
            code=digest_of(digests),
            evaluator=_evaluator_digest(),
        )
        plan = plan.model_copy(update={"identity": identity, "overrides": tuple(overrides)})
        return cls(files, plan, commit_of(submission), document, digests, notes)


def _check_run_sh(script: Path) -> None:
    if not script.is_file():
        folder = display_path(script.parent)
        raise InputError(f"{folder}: no run.sh here. Name a submission's folder.")
    if b"\r\n" in script.read_bytes():
        raise InputError(f"{display_path(script)}: has Windows line endings. Save it with LF.")


def _experiment_path(given: Path | None, files: SubmissionFiles) -> Path:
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

    named = given or read_manifest(display_path(files.root)).experiment
    path = Path(os.path.normpath(files.root / named))
    if given and given.exists():
        path = given.resolve()
    if given or uses_the_kit(files.root):
        require_in_snapshot(path, named)
    if uses_the_kit(files.root):
        for base in extended_files(display_path(path)):
            require_in_snapshot(base, display_path(base))
    return Path(os.path.relpath(path, files.root))


@functools.cache
def _evaluator_digest() -> str:
    files = evaluator_files()
    names = [name for name in files.names if can_affect_training("evaluator" / name)]
    return digest_of({str(n): code_digest(n, (files.root / n).read_bytes()) for n in names})
