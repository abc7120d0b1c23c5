"""Where a run starts from: nothing, its own last checkpoint, or another run's."""

import secrets
from dataclasses import dataclass, replace
from pathlib import Path

from evaluator import __version__
from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.settings import fold
from procgen_kit.experiment.changes import allowed_changes
from procgen_kit.experiment.experiment import Experiment, check
from procgen_kit.experiment.file import read_experiment, with_overrides
from procgen_kit.experiment.judged import as_judged
from procgen_kit.install.extras import need_extra
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.folder import RunFolder, find_checkpoint
from procgen_kit.runs.progress import Progress
from procgen_kit.sampling.sources import engine_sha256


@dataclass(frozen=True)
class Request:
    file: Path
    name: str | None
    """Which of the file's experiments, or another name for it."""
    overrides: list[str]
    outputs: Path


@dataclass(frozen=True)
class Start:
    file: Path
    experiment: Experiment
    run: RunFolder
    seed: int
    overrides: list[str]
    checkpoint: Checkpoint | None
    changes: list[str]

    def record(self, started: float) -> None:
        """Call this with the run locked."""
        self.run.stop_request.unlink(missing_ok=True)
        Progress(steps=self.checkpoint.steps if self.checkpoint else 0).write(self.run)
        self.run.write_record(
            {
                "name": self.experiment.name,
                "file": str(self.file.resolve()),
                "experiment": self.experiment.resolved(),
                "overrides": self.overrides,
                "seed": self.seed,
                "started_from": self.checkpoint and str(self.checkpoint.path.resolve()),
                "started": started,
                "kit_version": __version__,
                "engine_sha256": engine_sha256(),
            }
        )


def new_run(request: Request, catalogue: Catalogue, restore: Path | None = None) -> Start:
    checkpoint = Checkpoint.open(find_checkpoint(restore)) if restore else None
    name, document = read_experiment(request.file, request.name)
    document = with_overrides(document, request.overrides)
    experiment, changes = _checked(name, document, catalogue), []
    if checkpoint:
        changes = allowed_changes(
            checkpoint.experiment, experiment, document, catalogue, same_run=False
        )
        _check_steps_remain(checkpoint, experiment, document)
    seed = experiment.config.seed
    run = RunFolder.create(request.outputs / name, experiment.config.env_config.env_name)
    seed = secrets.randbits(31) if seed is None else seed
    return Start(request.file, experiment, run, seed, request.overrides, checkpoint, changes)


def resumed_run(request: Request, catalogue: Catalogue, run: RunFolder | None = None) -> Start:
    """The run's earlier `--set` flags still hold, beneath the new ones."""
    name, document = read_experiment(request.file, request.name)
    run = run or _latest_run(request.outputs / name, document, request.overrides)
    record = run.record()
    overrides = [
        *(o for o in record["overrides"] if o not in request.overrides),
        *request.overrides,
    ]
    document = with_overrides(document, overrides)
    experiment = _checked(record["name"], document, catalogue)
    changes = allowed_changes(record["experiment"], experiment, document, catalogue, same_run=True)
    # A restored run that was killed before its own first checkpoint starts as it did before.
    path = run.checkpoints()[-1] if run.checkpoints() else record["started_from"]
    checkpoint = Checkpoint.open(Path(path)) if path else None
    return Start(request.file, experiment, run, record["seed"], overrides, checkpoint, changes)


def _checked(name: str, document: Document, catalogue: Catalogue) -> Experiment:
    judged, notes = as_judged(document)
    experiment = check(name, judged, catalogue)
    if experiment.wandb:
        need_extra("wandb", catalogue.submission)
    return replace(experiment, notes=(*experiment.notes, *notes))


def named_run(folder: Path) -> RunFolder:
    """The run in `folder`; or, if that is an experiment's, the latest run in it."""
    run = RunFolder(folder.resolve())
    return run if (folder / "run.json").exists() else _resumable(run.path)[0]


def _resumable(folder: Path) -> list[RunFolder]:
    """Newest first. A run that failed before it saved anything has nothing to go on from."""
    runs = RunFolder.newest_first(folder)
    if runs := [run for run in runs if run.checkpoints() or Progress.read(run).phase != "failed"]:
        return runs
    raise InputError(f"{folder}: no run to resume. Leave out --resume to start one.")


def _latest_run(folder: Path, document: Document, overrides: list[str]) -> RunFolder:
    """The latest run of the game that is asked for, or failing that, of any game."""
    runs = _resumable(folder)
    for run in runs:
        record = run.record()
        asked = with_overrides(document, record["overrides"] + overrides)
        game = asked.section("config", "env_config", "env_name").data
        if fold(game) == record["experiment"]["config"]["env_config"]["env_name"]:
            return run
    return runs[0]


def _check_steps_remain(checkpoint: Checkpoint, experiment: Experiment, document: Document) -> None:
    limit = experiment.stop.timesteps_total
    if limit and checkpoint.steps + experiment.config.batch_size > limit:
        raise InputError(
            f"{document.where('stop', 'timesteps_total')}: the checkpoint has taken "
            f"{checkpoint.steps:,} steps, which count. Raise timesteps_total to "
            f"{checkpoint.steps + experiment.config.batch_size:,} or more."
        )
