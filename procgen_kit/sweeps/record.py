"""A sweep's folder, and its record of settings and results. docs/formats.md describes them.

Tune saves no scheduler's state, so a sweep goes on from this record alone.
"""

import json
import secrets
import statistics
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.settings import Settings
from evaluator.documents.storage import Format, claim_folder
from evaluator.judging.folder import remove_folder
from evaluator.judging.snapshot import select_files
from procgen_kit.sweeps.plan import SearchSample, SweepPlan

SWEEP = Format("procgen-kit sweep", 1)


class RunOutcome(Settings):
    """Where one run stood at the end of a stage."""

    steps: int = 0
    score: float | None = None
    failure: str | None = None


class StageResult(Settings):
    """One trial's, at the end of one stage."""

    point: SearchSample
    came_from: str
    """The trial whose checkpoints it went on from: under PBT, not always its own."""
    runs: dict[str, RunOutcome]

    @property
    def failure(self) -> str | None:
        return next((f"{run}: {o.failure}" for run, o in self.runs.items() if o.failure), None)

    @property
    def score(self) -> float | None:
        """The mean over all games and seeds, so that no one game can be tuned for."""
        scores = [each.score for each in self.runs.values() if each.score is not None]
        return statistics.fmean(scores) if len(scores) == len(self.runs) else None


class TrialRecord(Settings):
    point: SearchSample
    results: tuple[StageResult, ...] = ()
    """One for each stage so far."""
    ended: bool = False


@dataclass
class Sweep:
    path: Path
    plan: SweepPlan
    trials: dict[str, TrialRecord]
    storage: str | None = None
    """The place in S3 where its runs are, if they are not in its folder."""
    code: list[str] = field(default_factory=list)
    """The digest of each version of the code that it has run with."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Sweep":
        stored = Document(SWEEP.read(path / "sweep.json"), str(path / "sweep.json"))
        trials = {
            name: stored.section("trials", name).read_as(TrialRecord)
            for name in stored.data["trials"]
        }
        return cls(
            path,
            stored.section("plan").read_as(SweepPlan),
            trials,
            stored.data["storage"],
            stored.data["code"],
        )

    @classmethod
    def claim(cls, path: Path) -> None:
        """Make the folder, or check that it is a sweep's."""
        claim_folder(path, "Name a new folder with --out.", ".sweep")

    @classmethod
    def begin(cls, path: Path, plan: SweepPlan, submission: Path, storage: str | None) -> "Sweep":
        """Go on with what is there, on a fresh copy of the code: a fault may have been mended."""
        files = select_files(submission, most_mb=100)
        files = replace(files, names=[n for n in files.names if not n.name.startswith(".env")])
        code = files.digest()[:12]
        if (path / "sweep.json").exists():
            sweep = cls.read(path)
            sweep._check_same(plan, storage)
            sweep.plan = plan
            sweep._forget_unsettled()
        else:
            points = () if plan.sweep.method == "bohb" else plan.points()
            trials = {trial_name(i): TrialRecord(point=each) for i, each in enumerate(points)}
            # The folder's own name there, so that two folders never share their runs.
            sweep = cls(path, plan, trials, storage and f"{storage}/sweep-{secrets.token_hex(4)}")
        sweep.notes = list(files.left_out)
        if sweep.code and sweep.code[-1] != code:
            sweep.notes.append(
                "the code has changed since this sweep last ran. What has ended is kept, not "
                "run again: for that, name a new folder with --out."
            )
        if not sweep.is_finished and sweep.code[-1:] != [code]:
            sweep.code.append(code)
            remove_folder(sweep.snapshot)
            files.copy_to(sweep.snapshot)
        sweep.write()
        return sweep

    @property
    def snapshot(self) -> Path:
        return self.path / "snapshots" / self.code[-1]

    @property
    def is_finished(self) -> bool:
        return sum(each.ended for each in self.trials.values()) == self.plan.count

    def write(self) -> None:
        trials = {name: each.model_dump(mode="json") for name, each in self.trials.items()}
        SWEEP.write(
            self.path / "sweep.json",
            {
                "plan": self.plan.model_dump(mode="json"),
                "storage": self.storage,
                "code": self.code,
                "trials": trials,
            },
        )

    def note(self, name: str, stage: int, result: StageResult) -> bool:
        """Whether it is news, and not one that was replayed to a scheduler."""
        if stage != len((trial := self.trials[name]).results) + 1:
            return False
        self.change(name, results=(*trial.results, result))
        return True

    def change(self, name: str, **changes: Any) -> None:
        self.trials[name] = self.trials[name].model_copy(update=changes)
        self.write()

    def label(self, name: str) -> str:
        """Its latest values, under the shortest keys that tell them apart."""
        trial = self.trials[name]
        setting = self.plan.setting(trial.results[-1].point if trial.results else trial.point)
        short = [key.rpartition(".")[2] for key in setting]
        keys = short if len(set(short)) == len(short) else list(setting)
        values = (
            f"{v:.3g}" if type(v) is float else json.dumps(v).strip('"') for v in setting.values()
        )
        return ", ".join(f"{key}={value}" for key, value in zip(keys, values, strict=True))

    def ranked(self) -> list[str]:
        """Best first: those that went furthest, by their last scores."""

        def merit(name: str) -> tuple[float, ...]:
            results = self.trials[name].results
            return (len(results), s) if results and (s := results[-1].score) is not None else (0,)

        return sorted(self.trials, key=merit, reverse=True)

    def _check_same(self, plan: SweepPlan, storage: str | None) -> None:
        if self.plan.short_name != plan.short_name:
            raise InputError(f"{self.path}: holds another sweep. Name a new folder with --out.")
        if (self.storage and self.storage.rpartition("/")[0]) != storage:
            raise InputError(
                f"{self.path}: this sweep's runs are in {self.storage or 'its folder'}. "
                "Go on with them there, or name a new folder with --out."
            )

    def _forget_unsettled(self) -> None:
        """A failure is tried again. PBT goes back to the last stage that all its members ended."""
        lengths = {name: len(each.results) for name, each in self.trials.items()}
        if self.plan.sweep.method == "pbt":
            stage = min(lengths.values())
            while stage and all(each.results[stage - 1].failure for each in self.trials.values()):
                stage -= 1
            if stage == self.plan.stages and any(
                t.results[-1].failure for t in self.trials.values()
            ):
                stage -= 1  # There is no later stage in which to replace that member.
            lengths = dict.fromkeys(lengths, stage)
        else:
            lengths = {
                n: sum(not r.failure for r in each.results) for n, each in self.trials.items()
            }
        for name, trial in self.trials.items():
            if lengths[name] < len(trial.results):
                self.trials[name] = TrialRecord(
                    point=trial.point, results=trial.results[: lengths[name]]
                )


def trial_name(number: int) -> str:
    return f"trial-{number:03}"
