"""What a run trains, and where it starts: from scratch, resumed, restored or fine-tuned."""

import math
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from evaluator import __version__
from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.games.library import under_judge
from evaluator.judging.digests import digest_of
from evaluator.judging.snapshot import select_files
from procgen_kit.experiment.changes import (
    allowed_changes,
    check_same_model,
    with_stored_initialisation,
)
from procgen_kit.experiment.experiment import Experiment, check_experiment
from procgen_kit.experiment.file import ExperimentFile, with_overrides
from procgen_kit.experiment.judged import apply_judge_rules
from procgen_kit.experiment.notes import zero_lr_time
from procgen_kit.experiment.settings import parse_games
from procgen_kit.experiment.used_code import used_file_digests
from procgen_kit.install.environment import require_extra
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.runs.checkpoints import Checkpoint, schedule_time
from procgen_kit.runs.folder import RunFolder, find_checkpoint
from procgen_kit.runs.monitor import Progress
from procgen_kit.sampling.games import engine_sha256


@dataclass(frozen=True)
class RunSpec:
    experiment: Experiment
    registry: PluginRegistry
    run: RunFolder
    seed: int
    file: Path
    overrides: Sequence[str] = ()
    checkpoint: Checkpoint | None = None
    """The checkpoint to continue from. Its path is absolute."""
    changes: Sequence[str] = ()
    """A line for each setting that differs from the checkpoint's."""
    started: float = field(default_factory=time.time)
    """When the command began, in Unix time. Start-up counts towards the time limit."""
    threads: int | None = None
    """The CPUs that a scheduler gave to the learner. None chooses from this machine's."""
    remote_runners: bool = False
    """Whether env runners are Ray actors. Otherwise they take turns in the learner's process."""
    budget_share: float = 1.0
    """The experiment's limits as a fraction of the whole run's. Below 1 in a stage of a sweep."""
    weights_from: Path | None = None
    """The checkpoint whose weights are fine-tuned. Once the run has its own, only a record."""

    @property
    def same_run(self) -> bool:
        """Whether the checkpoint is this run's own (`--resume`), not another's (`--restore`)."""
        return self.checkpoint is not None and self.checkpoint.path.parents[1] == self.run.path

    def record(self) -> None:
        """Write `run.json` and reset the run's progress. Call this with the run locked."""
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
                "weights_from": self.weights_from and str(self.weights_from),
                **self._lineage(),
                "started": self.started,
                "kit_version": __version__,
                "engine_sha256": engine_sha256(),
            }
        )

    def _lineage(self) -> dict[str, str | None]:
        """Return what keeps this run from being pooled with others: its code, and any restore."""
        code = None
        if not under_judge():  # An evaluation has its own digest, and start-up is on the clock.
            files = select_files(self.registry.submission, max_mb=math.inf)
            experiment = Document(self.experiment.resolved(), self.experiment.name)
            code = digest_of(used_file_digests(files, experiment, parse_kit=False))
        if not (self.same_run and (self.run.path / "run.json").exists()):
            restored = self.checkpoint and not self.same_run and str(self.checkpoint.path)
            return {"code_sha256": code, "restored_from": restored or None}
        earlier = self.run.record()
        if code:  # A run that is resumed after an edit belongs to both versions of the code.
            code = "+".join(dict.fromkeys([*(earlier.get("code_sha256") or "").split("+"), code]))
        return {"code_sha256": code, "restored_from": self.run.restored_from()}


def new_run(
    file: ExperimentFile,
    overrides: list[str],
    outputs: Path,
    registry: PluginRegistry,
    restore: Path | None = None,
    fine_tune: Path | None = None,
) -> RunSpec:
    """Check the experiment, and create a folder for its run in `outputs`."""
    checkpoint = Checkpoint.open(find_checkpoint(restore).resolve()) if restore else None
    if checkpoint:
        overrides = _keeping_game(checkpoint, overrides)
    document = with_overrides(file.document, overrides)
    experiment = _check(file.name, document, registry)
    changes = []
    if checkpoint:
        before = checkpoint.experiment
        if not under_judge():
            _check_game_is_chosen(checkpoint, experiment, document)
        experiment = with_stored_initialisation(experiment, before)
        changes = allowed_changes(before, experiment, document, registry, same_run=False)
        _check_steps_remain(checkpoint, experiment, document)
        _check_lr_remains(checkpoint, experiment, document)
    weights = find_checkpoint(fine_tune).resolve() if fine_tune else None
    if weights:
        before = Checkpoint.open(weights).experiment
        experiment = with_stored_initialisation(experiment, before)
        check_same_model(before, experiment, document, registry)
    run = RunFolder.create(outputs / file.name, experiment.config.env_config.games_label)
    seed = secrets.randbits(31) if experiment.config.seed is None else experiment.config.seed
    spec = RunSpec(experiment, registry, run, seed, file.path, overrides, checkpoint, changes)
    return replace(spec, weights_from=weights)


def resumed_run(
    file: ExperimentFile, overrides: list[str], run: RunFolder, registry: PluginRegistry
) -> RunSpec:
    """Return the spec that continues a run. Its earlier `--set` flags apply, then `overrides`."""
    record = run.record()
    overrides = [*(each for each in record["overrides"] if each not in overrides), *overrides]
    document = with_overrides(file.document, overrides)
    experiment = _check(record["name"], document, registry, stored=True)
    experiment = with_stored_initialisation(experiment, record["experiment"])
    changes = allowed_changes(record["experiment"], experiment, document, registry, same_run=True)
    # A run with no checkpoint of its own restarts from its `--restore` checkpoint, if it had one.
    path = run.checkpoints()[-1] if run.checkpoints() else record["started_from"]
    checkpoint = Checkpoint.open(Path(path)) if path else None
    if checkpoint and any(change.startswith("stop.") for change in changes) and not under_judge():
        _check_lr_remains(checkpoint, experiment, document)
    seed, weights = record["seed"], record.get("weights_from")
    spec = RunSpec(experiment, registry, run, seed, file.path, overrides, checkpoint, changes)
    return replace(spec, weights_from=Path(weights) if weights else None)


def named_run(folder: Path) -> RunFolder:
    """The run in `folder`. If `folder` holds an experiment's runs, the latest of them."""
    if folder.is_file():
        raise InputError(
            f"{folder}: --resume takes a run's folder. To start a new run from a checkpoint, "
            "use --restore or --fine-tune."
        )
    run = RunFolder(folder.resolve())
    return run if (folder / "run.json").exists() else _resumable_runs(run.path)[0]


def latest_run(file: ExperimentFile, overrides: list[str], outputs: Path) -> RunFolder:
    """The experiment's latest run on the requested game, or failing that, on any game."""
    runs = _resumable_runs(outputs / file.name)
    for run in runs:
        record = run.record()
        requested = with_overrides(file.document, record["overrides"] + overrides)
        games = requested.section("config", "env_config", "env_name").data
        trained_on = record["experiment"]["config"]["env_config"]["env_name"]
        with suppress(ValueError, TypeError):  # Checking the experiment will report a bad name.
            if parse_games(games) == parse_games(trained_on):
                return run
    return runs[0]


def _resumable_runs(folder: Path) -> list[RunFolder]:
    """Newest first. A run that failed before its first checkpoint is not resumable."""
    runs = RunFolder.newest_first(folder)
    if runs := [run for run in runs if run.checkpoints() or Progress.read(run).phase != "failed"]:
        return runs
    raise InputError(f"{folder}: no run to resume. Leave out --resume to start one.")


def _check(
    name: str, document: Document, registry: PluginRegistry, stored: bool = False
) -> Experiment:
    judged, notes = apply_judge_rules(document)
    experiment = check_experiment(name, judged, registry, stored)
    if experiment.wandb:
        require_extra("wandb", registry.submission)
    return experiment.model_copy(update={"notes": (*experiment.notes, *notes)})


def _keeping_game(checkpoint: Checkpoint, overrides: list[str]) -> list[str]:
    """Put first the `--set` flags that chose the game of the checkpoint's run."""
    run = RunFolder(checkpoint.path.parents[1])
    earlier = run.record()["overrides"] if (run.path / "run.json").exists() else []
    kept = [each for each in earlier if each.lower().startswith("config.env_config.env_name=")]
    return [*(each for each in kept if each not in overrides), *overrides]


def _check_game_is_chosen(checkpoint: Checkpoint, now: Experiment, document: Document) -> None:
    """An experiment file's game is often only a default, so it cannot move a run by itself."""
    trained_on = parse_games(checkpoint.experiment["config"]["env_config"]["env_name"])
    place = document.where("config", "env_config", "env_name")
    if trained_on != now.config.env_config.games and not place.startswith("--"):
        games = "+".join(trained_on), "+".join(now.config.env_config.games)
        raise InputError(
            f"{place}: this experiment is on {games[1]}, but the checkpoint was trained on "
            f"{games[0]}. Say which to train on: --set config.env_config.env_name={games[0]}"
        )


def _check_lr_remains(checkpoint: Checkpoint, experiment: Experiment, document: Document) -> None:
    config = experiment.config
    if (end := zero_lr_time(config)) is None or config.schedule_by == "budget":
        return
    if (now := schedule_time(checkpoint.state(), config)) >= end:
        raise InputError(
            f"{document.where('config', 'lr_schedule')}: lr_schedule is 0 from {end:,.12g} "
            f"{config.schedule_by} on, and the checkpoint is at {now:,.0f}, so nothing would be "
            "learnt. Extend the schedule, or give a constant rate with --set config.lr=1e-4."
        )


def _check_steps_remain(checkpoint: Checkpoint, experiment: Experiment, document: Document) -> None:
    limit = experiment.stop.timesteps_total
    needed = checkpoint.steps + experiment.config.batch_size
    if limit and needed > limit:
        raise InputError(
            f"{document.where('stop', 'timesteps_total')}: the checkpoint's {checkpoint.steps:,} "
            f"steps count towards the limit. Raise timesteps_total to {needed:,} or more."
        )
