"""Where a run starts from: nothing, its own last checkpoint, or another run's."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from evaluator import __version__
from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.settings import fold
from evaluator.games.library import library_hash
from procgen_kit.experiment.changes import allowed_changes
from procgen_kit.experiment.experiment import Experiment, check
from procgen_kit.experiment.file import with_overrides
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.folder import RunFolder, find_checkpoint
from procgen_kit.runs.progress import Progress


@dataclass(frozen=True)
class Request:
    name: str
    document: Document
    overrides: list[str]
    runs: Path
    """The folder of this experiment's runs."""


@dataclass(frozen=True)
class Start:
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
                "experiment": self.experiment.resolved(),
                "overrides": self.overrides,
                "seed": self.seed,
                "started_from": self.checkpoint and str(self.checkpoint.path.resolve()),
                "started": started,
                "kit_version": __version__,
                "engine_sha256": library_hash(),
            }
        )


def new_run(request: Request, catalogue: Catalogue, restore: Path | None = None) -> Start:
    checkpoint = Checkpoint.open(find_checkpoint(restore)) if restore else None
    document = with_overrides(request.document, request.overrides)
    experiment, changes = check(request.name, document, catalogue), []
    if checkpoint:
        changes = allowed_changes(
            checkpoint.experiment, experiment, document, catalogue, same_run=False
        )
        _check_steps_remain(checkpoint, experiment, document)
    seed = experiment.config.seed
    run = RunFolder.create(request.runs, experiment.config.env_config.env_name)
    seed = secrets.randbits(31) if seed is None else seed
    return Start(experiment, run, seed, request.overrides, checkpoint, changes)


def resumed_run(request: Request, catalogue: Catalogue, folder: Path | None = None) -> Start:
    """The run's earlier `--set` flags still hold, beneath the new ones."""
    run = RunFolder(folder.resolve()) if folder else _latest_run(request)
    record = run.record()
    overrides = [
        *(o for o in record["overrides"] if o not in request.overrides),
        *request.overrides,
    ]
    document = with_overrides(request.document, overrides)
    experiment = check(record["name"], document, catalogue)
    changes = allowed_changes(record["experiment"], experiment, document, catalogue, same_run=True)
    # A restored run that was killed before its own first checkpoint starts as it did before.
    path = run.checkpoints()[-1] if run.checkpoints() else record["started_from"]
    checkpoint = Checkpoint.open(Path(path)) if path else None
    return Start(experiment, run, record["seed"], overrides, checkpoint, changes)


def _latest_run(request: Request) -> RunFolder:
    """The latest run of the game that is asked for, or failing that, of any game."""
    runs = RunFolder.newest_first(request.runs)
    if not runs:
        raise InputError(f"{request.runs}: no run to resume. Leave out --resume to start one.")
    for run in runs:
        record = run.record()
        document = with_overrides(request.document, record["overrides"] + request.overrides)
        game = document.section("config", "env_config", "env_name").data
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
