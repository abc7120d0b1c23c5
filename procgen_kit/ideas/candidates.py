"""Choose an idea's two candidates, check them, and describe how they differ."""

import difflib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.settings import fold_case
from evaluator.games.settings import GameSettings
from evaluator.judging.snapshot import git
from evaluator.rules.rules import Rules
from procgen_kit.evaluation.candidate import Candidate
from procgen_kit.experiment.changes import differences
from procgen_kit.experiment.experiment import check_experiment
from procgen_kit.experiment.judged import (
    IGNORED_BY_JUDGE,
    IGNORED_WITHOUT_TIME_LIMITS,
    judged_settings,
)
from procgen_kit.experiment.used_code import existing_files, uses_the_kit
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.training.watchdog import supervise

_MAX_FILES_NAMED = 6
_SAME = (
    "The idea is the same as its baseline, apart from comments and keys that the judge ignores.\n"
    "  To try another experiment:  ./run.sh try experiments/idea.yaml\n"
    "  To try another value:       ./run.sh try --set config.gamma=0.997\n"
    "  To try uncommitted edits:   ./run.sh try --against HEAD\n"
    "  To try the last commit:     ./run.sh try --against HEAD~1"
)


@dataclass(frozen=True)
class Candidates:
    idea: Candidate
    baseline: Candidate

    def check(self) -> list[str]:
        """Raise `InputError` for a mistake that would fail every run. Return the idea's notes.

        A baseline from a commit is not checked, since that needs the commit's own kit.
        """
        resolved, notes = _resolve(self.idea)
        if self.baseline.files.root == self.idea.files.root:
            same_code = self.idea.file_digests == self.baseline.file_digests
            if _resolve(self.baseline)[0] == resolved and same_code:
                raise InputError(_SAME)
        return notes

    def changes(self) -> list[str]:
        """Return a line for each setting that differs, and for each file that was edited."""
        old, new = (judged_settings(each.experiment) for each in (self.baseline, self.idea))
        settings = [
            f"{'.'.join(keys)}: {_shown(before)} → {_shown(after)}"
            for keys, before, after in differences(old, new)
        ]
        files = [
            name if name in self.baseline.file_digests else f"{name} (only the idea uses it)"
            for name in self._changed_files()
        ]
        if len(files) > _MAX_FILES_NAMED:
            files[_MAX_FILES_NAMED - 1 :] = [f"{len(files) - _MAX_FILES_NAMED + 1} more files"]
        return [*settings, *files]

    def diff(self) -> str:
        """Return the edits to Python files as a unified diff, since they may never be committed."""

        def lines(candidate: Candidate, name: str) -> list[str]:
            path = candidate.files.root / name
            used = name in candidate.file_digests
            return path.read_text(errors="replace").splitlines(keepends=True) if used else []

        return "".join(
            line
            for name in self._changed_files()
            if name.endswith(".py")
            for line in difflib.unified_diff(
                lines(self.baseline, name), lines(self.idea, name), f"a/{name}", f"b/{name}"
            )
        )

    def shared_edits(self) -> list[str]:
        """Return the files with uncommitted edits that the baseline has too."""
        if self.baseline.files.root != self.idea.files.root:
            return []
        edited = git(self.idea.files.root, "diff", "--name-only", "--relative", "-z", "HEAD") or ""
        return [name for name in edited.split("\0") if name in self.baseline.file_digests]

    def _changed_files(self) -> list[str]:
        old, new = self.baseline.file_digests, self.idea.file_digests
        deleted = [name for name in old if not (self.idea.files.root / name).exists()]
        return sorted([*(name for name in new if new[name] != old.get(name)), *deleted])


@contextmanager
def choose_candidates(
    submission: Path, rules: Rules, file: Path | None, overrides: Sequence[str], against: str | None
) -> Iterator[Candidates]:
    """`against` is an experiment's file, a git revision, or `REVISION:FILE`."""
    if not uses_the_kit(submission):
        raise InputError(
            f"{submission}: try needs an agent that is built on the kit. For another agent, "
            "evaluate each version, and then use compare."
        )
    _refuse_ignored_overrides(overrides)
    idea = Candidate.read(submission, rules, file, overrides)
    with tempfile.TemporaryDirectory(prefix="baseline-") as scratch:
        if against is None or existing_files([against], Path(), submission):
            baseline = Candidate.read(submission, rules, Path(against) if against else None)
        else:
            own_file = idea.plan.experiment if file else None
            baseline = _read_commit(submission, rules, against, own_file, Path(scratch).resolve())
        if idea.plan.method == baseline.plan.method:
            raise InputError(_SAME)
        yield Candidates(idea, baseline)


def _refuse_ignored_overrides(overrides: Sequence[str]) -> None:
    for override in overrides:
        keys = tuple(map(fold_case, override.partition("=")[0].strip().split(".")))
        for ignored in IGNORED_BY_JUDGE + IGNORED_WITHOUT_TIME_LIMITS:
            if keys[: len(ignored)] == ignored:
                raise InputError(
                    f"--set {override}: try ignores {'.'.join(ignored)}. The rules choose the "
                    "games, levels and seeds, and only steps end a run. Use --games, --track, "
                    "--first-seed or --steps."
                )


def _read_commit(
    submission: Path, rules: Rules, against: str, own_file: str | None, scratch: Path
) -> Candidate:
    """The experiment is the one in `against`, or else the idea's own, or else the commit's."""
    revision, _, file = against.partition(":")
    found = git(submission, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    if not found:
        raise InputError(
            f"--against {against}: neither an experiment's file nor a commit. Name a file, or "
            "commit your baseline to git and name it, as in --against HEAD."
        )
    folder = _check_out(submission, commit := found.strip(), scratch)
    if own_file and not file and (folder / own_file).is_file():
        file = own_file
    try:
        baseline = Candidate.read(folder, rules, folder / file if file else None)
    except InputError as problem:
        message = str(problem).replace(f"{folder}/", "").replace(str(folder), "the commit")
        raise InputError(f"--against {against}: {message}") from None
    return replace(baseline, commit=commit)


def _check_out(submission: Path, commit: str, scratch: Path) -> Path:
    """Write the commit's files without touching the user's index. Return the submission's copy."""
    top = Path(str(git(submission, "rev-parse", "--show-toplevel")).removesuffix("\n"))
    variables = os.environ | {"GIT_INDEX_FILE": str(scratch / "index")}
    for arguments in (["read-tree", commit], ["checkout-index", "-a", f"--prefix={scratch}/tree/"]):
        done = subprocess.run(["git", *arguments], cwd=top, env=variables, capture_output=True)
        if done.returncode:
            raise InputError(f"--against {commit}: {done.stderr.decode(errors='replace').strip()}")
    return scratch / "tree" / submission.relative_to(top)


def _resolve(candidate: Candidate) -> tuple[Any, list[str]]:
    """Check the experiment in a child process, so that this one never imports torch or a plugin."""
    return supervise(partial(_resolve_here, candidate), "fork")


def _resolve_here(candidate: Candidate) -> tuple[Any, list[str]]:
    rules, document = candidate.plan.rules, candidate.experiment
    for key, value in GameSettings.by_rules(rules, rules.games[0], training=True):
        document = document.replacing(["config", "env_config", key], value, "the rules")
    experiment = check_experiment("idea", document, PluginRegistry(candidate.files.root))
    return judged_settings(Document(experiment.resolved(), "")), list(experiment.notes)


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False).strip('"')
