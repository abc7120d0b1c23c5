"""The record of each idea that was tried: `evaluations/ideas/<id>/idea.json`."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from evaluator.documents.document import Document
from evaluator.documents.settings import Settings
from evaluator.documents.storage import Format
from evaluator.judging.digests import digest_of
from evaluator.judging.folder import EvaluationFolder
from evaluator.rules.rules import Rules
from procgen_kit.evaluation.candidate import Candidate
from procgen_kit.evaluation.store import EvaluationStore
from procgen_kit.ideas.candidates import Candidates

IDEA = Format("procgen-kit idea", 1)


class Version(Settings):
    """The idea's or the baseline's experiment and code."""

    experiment: str
    overrides: tuple[str, ...]
    commit: str | None
    evaluation: str
    """The name of its folder in `evaluations/`."""

    @classmethod
    def of(cls, candidate: Candidate, folder: EvaluationFolder) -> "Version":
        return cls(
            experiment=candidate.plan.experiment,
            overrides=candidate.plan.overrides,
            commit=candidate.commit,
            evaluation=folder.path.name,
        )

    @property
    def short_commit(self) -> str | None:
        """The start of the 40-character hash, and any `+changes` after it."""
        return self.commit and self.commit[:7] + self.commit[40:]

    def __str__(self) -> str:
        overrides = f" with {', '.join(self.overrides)}" if self.overrides else ""
        return self.experiment + overrides + (f", at {self.short_commit}" if self.commit else "")


class IdeaRecord(Settings):
    started: float
    note: str
    changes: tuple[str, ...]
    idea: Version
    baseline: Version
    rules: Rules
    verdict: Literal["better", "worse", "undecided", "unfinished", "failed"] = "unfinished"
    seeds: int = 0
    """The number of rounds that have been judged."""
    difference: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class IdeaFolder:
    path: Path

    @classmethod
    def begin(
        cls,
        store: EvaluationStore,
        candidates: Candidates,
        folders: dict[str, EvaluationFolder],
        note: str | None,
    ) -> "IdeaFolder":
        """Record a new idea. One that was tried before keeps its record, but takes a new note."""
        name = digest_of([each.path.name for each in folders.values()])[:8]
        folder = cls(store.path / "ideas" / name)
        if not (folder.path / "idea.json").exists():
            folder.path.mkdir(parents=True, exist_ok=True)
            folder.diff_file.write_text(candidates.diff())
            record = IdeaRecord(
                started=time.time(),
                note="",
                changes=tuple(candidates.changes()),
                idea=Version.of(candidates.idea, folders["idea"]),
                baseline=Version.of(candidates.baseline, folders["baseline"]),
                rules=candidates.idea.plan.rules,
            )
            IDEA.write(folder.path / "idea.json", record.model_dump(mode="json"))
        if note is not None:
            folder.update(note=note)
        return folder

    @classmethod
    def oldest_first(cls, store: EvaluationStore) -> list["IdeaFolder"]:
        folders = [cls(path.parent) for path in store.path.glob("ideas/*/idea.json")]
        return sorted(folders, key=lambda folder: folder.record().started)

    @property
    def diff_file(self) -> Path:
        return self.path / "code.diff"

    def record(self) -> IdeaRecord:
        path = self.path / "idea.json"
        return Document(IDEA.read(path), str(path)).read_as(IdeaRecord)

    def update(self, **changes: Any) -> None:
        IDEA.write(self.path / "idea.json", self.record().model_dump(mode="json") | changes)
