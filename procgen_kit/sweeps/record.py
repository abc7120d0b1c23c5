"""A sweep's folder: its record (`sweep.json`) and its best trial (`best.yaml`).

Tune does not save scheduler state, so a sweep resumes from the record alone. See docs/formats.md.
"""

import itertools
import json
import secrets
import statistics
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.settings import Settings
from evaluator.documents.storage import Format, atomic_file, claim_folder
from evaluator.judging.digests import digest_of
from evaluator.judging.snapshot import SubmissionFiles, select_files
from evaluator.limits.files import remove_folder
from procgen_kit.experiment.experiment import check_experiment
from procgen_kit.experiment.used_code import is_own_code, used_file_digests
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.runs.folder import REPLAY_FOLDER
from procgen_kit.sweeps.compared import METHOD
from procgen_kit.sweeps.plan import SearchSample, SweepPlan
from procgen_kit.sweeps.storage import S3, storage_at

SWEEP = Format("procgen-kit sweep", 2)


class RunOutcome(Settings):
    """One run's step count and score at the end of a stage, or the error that ended the run."""

    steps: int = 0
    score: float | None = None
    failure: str | None = None


class StageResult(Settings):
    """The outcomes of all of one trial's runs at the end of one stage."""

    point: SearchSample
    came_from: str
    """The trial whose checkpoints the stage started from. Under PBT, it can be another trial."""
    runs: dict[str, RunOutcome]

    @property
    def failure(self) -> str | None:
        return next((f"{run}: {o.failure}" for run, o in self.runs.items() if o.failure), None)

    @property
    def run_scores(self) -> dict[str, list[float]]:
        scores: dict[str, list[float]] = {}
        for name, run in self.runs.items():
            if run.score is not None:
                scores.setdefault(name.rpartition("-")[0], []).append(run.score)
        return scores

    @property
    def score(self) -> float | None:
        """The mean score over all games and seeds, so that a sweep cannot tune for one game."""
        scores = [each.score for each in self.runs.values() if each.score is not None]
        return statistics.fmean(scores) if len(scores) == len(self.runs) else None


class TrialRecord(Settings):
    point: SearchSample
    results: tuple[StageResult, ...] = ()
    """One result for each completed stage."""
    ended: bool = False


@dataclass
class Sweep:
    path: Path
    plan: SweepPlan
    trials: dict[str, TrialRecord]
    storage: str | None = None
    """The S3 URL under which the runs are stored, or None if they are in the sweep's folder."""
    code: list[str] = field(default_factory=list)
    """The name of each snapshot of the submission that the sweep has had. The last is in use."""
    code_sha256: str | None = None
    """The digest of the code that the runs use, less its comments. Version 1 has none."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Sweep":
        stored = Document(SWEEP.read(path / "sweep.json"), str(path / "sweep.json"))
        data = stored.data
        trials = {key: stored.section("trials", key).read_as(TrialRecord) for key in data["trials"]}
        plan = stored.section("plan").read_as(SweepPlan)
        return cls(path, plan, trials, data["storage"], data["code"], data.get("code_sha256"))

    @classmethod
    def claim(cls, path: Path) -> None:
        """Create the folder, or check that the existing folder belongs to a sweep."""
        claim_folder(path, "Name a new folder with --out.", ".sweep")

    @classmethod
    def begin(cls, path: Path, plan: SweepPlan, submission: Path, storage: str | None) -> "Sweep":
        """Start or resume the sweep in `path`, unless its runs were trained by other code."""
        files = _code_files(submission)
        used_code = digest_of(_used_files(files, plan))
        if (path / "sweep.json").exists():
            sweep = cls.read(path)
            sweep._check_same_sweep(plan, storage)
            if sweep.has_runs_of_other_code(submission):
                raise InputError(
                    f"{path}: its runs were trained by code that has changed since. Name a new "
                    "folder with --out. To finish it with the old code, give the same flags to "
                    f"{sweep.snapshot / 'run.sh'}."
                )
            sweep.plan = plan
            sweep._drop_results_to_retry()
        else:
            points = () if plan.sweep.method == "bohb" else plan.points()
            trials = {trial_name(i): TrialRecord(point=each) for i, each in enumerate(points)}
            # A random S3 prefix ensures that two sweep folders never share runs.
            sweep = cls(path, plan, trials, storage and f"{storage}/sweep-{secrets.token_hex(4)}")
        sweep.notes = list(files.left_out)
        if not sweep.is_finished and not (
            sweep.code_sha256 == used_code and sweep.snapshot.exists()
        ):
            sweep.code.append(files.digest()[:12])
            sweep.code_sha256 = used_code
            remove_folder(sweep.snapshot)
            files.copy_to(sweep.snapshot)
        sweep.write()
        return sweep

    def has_runs_of_other_code(self, submission: Path) -> bool:
        if not (self.storage or any(self.path.glob("runs/*/*/checkpoints/*.npz"))):
            return False  # Nothing has been trained, so fixing a bug needs no new folder.
        now = _used_files(_code_files(submission), self.plan)
        if self.code_sha256:
            return self.code_sha256 != digest_of(now)
        # A sweep of version 1 is opened by an upgraded kit, so only the user's code is compared.
        then = _used_files(_code_files(self.snapshot), self.plan) if self.snapshot.exists() else now
        return any(then.get(name) != now.get(name) for name in {*then, *now} if is_own_code(name))

    @property
    def snapshot(self) -> Path:
        return self.path / "snapshots" / self.code[-1]

    @property
    def is_finished(self) -> bool:
        return sum(each.ended for each in self.trials.values()) == self.plan.num_trials

    def write(self) -> None:
        trials = {name: each.model_dump(mode="json") for name, each in self.trials.items()}
        plan = self.plan.model_dump(mode="json")
        record = {"plan": plan, "storage": self.storage, "code": self.code, "trials": trials}
        SWEEP.write(self.path / "sweep.json", record | {"code_sha256": self.code_sha256})

    def download_runs(self, checkpoints: bool) -> None:
        """Copy the runs from S3 to the sweep's folder, with or without their checkpoints."""
        storage = S3(str(self.storage))
        left_out = (
            [f"/{REPLAY_FOLDER}/"] if checkpoints else [f"/{REPLAY_FOLDER}/", "/checkpoints/"]
        )
        storage.fetch("runs", self.path / "runs", lambda name: not any(x in name for x in left_out))

    def delete_replay_data(self) -> None:
        """Call this once the sweep has finished. No run is resumed then, and the data is large."""
        storage = storage_at(self.storage or str(self.path))
        runs = [f"{game}-{seed}" for game, seed in self.plan.pairs]
        for name, trial in self.trials.items():
            folders = [f"runs/{name}"]
            if self.plan.sweep.method == "pbt":  # It keeps copies of the latest two stages.
                folders += [f"stages/{name}/{len(trial.results) - back}" for back in (0, 1)]
            for folder, run in itertools.product(folders, runs):
                storage.remove(f"{folder}/{run}/{REPLAY_FOLDER}")

    def add_result(self, name: str, stage: int, result: StageResult) -> bool:
        """Record a stage's result. Return False for an old result replayed to the scheduler."""
        if stage != len((trial := self.trials[name]).results) + 1:
            return False
        self.update_trial(name, results=(*trial.results, result))
        return True

    def update_trial(self, name: str, **changes: Any) -> None:
        self.trials[name] = self.trials[name].model_copy(update=changes)
        self.write()

    def label(self, name: str) -> str:
        """Format a trial's latest values, as in `lr=0.001`. Full keys are used if names clash."""
        trial = self.trials[name]
        point = trial.results[-1].point if trial.results else trial.point
        chosen = self.plan.hyperparameters(point)
        method = [chosen.pop(METHOD)] if METHOD in chosen else []
        short = [key.rpartition(".")[2] for key in chosen]
        keys = short if len(set(short)) == len(short) else list(chosen)
        values = (
            f"{v:.3g}" if type(v) is float else json.dumps(v).strip('"') for v in chosen.values()
        )
        return ", ".join([*method, *(f"{k}={v}" for k, v in zip(keys, values, strict=True))])

    @property
    def unlike_keys(self) -> list[str]:
        """If there are any, the trials' scores are not comparable, and there is no best trial."""
        return self.plan.unlike_keys([each.point for each in self.trials.values()])

    def ranked(self) -> list[str]:
        """Return the trials' names, best first: by stages completed, then by the latest score."""
        if self.unlike_keys:
            return list(self.trials)

        def rank(name: str) -> tuple[float, ...]:
            results = self.trials[name].results
            return (len(results), s) if results and (s := results[-1].score) is not None else (0,)

        return sorted(self.trials, key=rank, reverse=True)

    def _check_same_sweep(self, plan: SweepPlan, storage: str | None) -> None:
        if self.plan.digest != plan.digest:
            raise InputError(f"{self.path}: holds another sweep. Name a new folder with --out.")
        if (self.storage and self.storage.rpartition("/")[0]) != storage:
            raise InputError(
                f"{self.path}: this sweep's runs are in {self.storage or 'its folder'}. "
                "Resume with the same storage, or name a new folder with --out."
            )

    def _drop_results_to_retry(self) -> None:
        """Drop failed results. For PBT, rewind to the last stage that every trial completed."""
        trials = self.trials.values()
        if self.plan.sweep.method == "pbt":
            stage = min(len(each.results) for each in trials)
            while stage and all(each.results[stage - 1].failure for each in trials):
                stage -= 1
            if stage == self.plan.stages and any(each.results[-1].failure for each in trials):
                stage -= 1  # No later stage remains in which PBT could replace the failed trial.
            keep = dict.fromkeys(self.trials, stage)
        else:
            keep = {name: sum(not r.failure for r in t.results) for name, t in self.trials.items()}
        for name, trial in self.trials.items():
            if (count := keep[name]) < len(trial.results):
                self.trials[name] = TrialRecord(point=trial.point, results=trial.results[:count])


def _code_files(submission: Path) -> SubmissionFiles:
    files = select_files(submission, max_mb=100)
    return replace(files, names=[n for n in files.names if not n.name.startswith(".env")])


def _used_files(files: SubmissionFiles, plan: SweepPlan) -> dict[str, str]:
    """A compared method may name plugins and files that the experiment does not."""
    experiments = [plan.experiment_with({METHOD: name}) for name in plan.sweep.compare]
    experiments = experiments or [plan.experiment_with({})]
    return {
        name: sha for each in experiments for name, sha in used_file_digests(files, each).items()
    }


def trial_name(number: int) -> str:
    return f"trial-{number:03}"


def write_best_experiment(sweep: Sweep, registry: PluginRegistry) -> Path | None:
    """Write the best trial to `best.yaml` and return its path, or None if there is no best."""
    plan = sweep.plan
    best = next(iter(sweep.ranked()), None)
    if not (best and (results := sweep.trials[best].results)) or results[-1].score is None:
        return None
    if sweep.unlike_keys:
        return None
    lineage = _lineage(sweep, best)
    document = plan.one_run(lineage[-1].point, *plan.pairs[0]).without("config", "seed")
    keys = check_experiment(plan.name, document, registry).config.key_names()
    games = ", ".join(plan.sweep.games)
    lines = [f"A sweep's best trial, {best}: mean score {results[-1].score:.3f} on {games}."]
    for key in plan.space:
        values = [plan.hyperparameters(each.point)[key] for each in lineage]
        if all(value == values[0] for value in values):
            continue
        if (schedule := f"{key.lower().removeprefix('config.')}_schedule") in keys:
            document = document.without(*key.split("."))
            document = document.replacing(["config", schedule], _schedule(lineage, values))
        else:
            lines.append(
                f"{key} cannot be scheduled, so its last value is used. By stage: {values}."
            )
    text = "".join(f"# {line}\n" for line in lines)
    text += yaml.safe_dump({plan.name: document.data}, sort_keys=False, default_flow_style=None)
    with atomic_file(path := sweep.path / "best.yaml") as file:
        file.write(text.encode())
    return path


def _lineage(sweep: Sweep, name: str) -> list[StageResult]:
    """Return the result of each stage that the trial descends from, following PBT's donors."""
    found: list[StageResult] = []
    for stage in reversed(range(len(sweep.trials[name].results))):
        found.insert(0, sweep.trials[name].results[stage])
        name = found[0].came_from
    return found


def _schedule(lineage: list[StageResult], values: list[float]) -> list[list[float]]:
    """Build a piecewise-constant schedule. Schedules interpolate, so each jump needs two points."""
    points = [[0, values[0]]]
    for result, before, after in zip(lineage, values, values[1:], strict=False):
        steps = min(each.steps for each in result.runs.values())
        if after != before and steps - 1 > points[-1][0]:
            points += [[steps - 1, before], [steps, after]]
    return points
