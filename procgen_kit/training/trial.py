"""Find out in seconds whether an experiment can train, save a checkpoint and load it again."""

import tempfile
import time
from contextlib import chdir, closing, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from evaluator.documents.errors import InputError
from procgen_kit.experiment.experiment import Experiment, Stop
from procgen_kit.experiment.settings import TEST_INTERVALS
from procgen_kit.notes import note, read_notes, recording_notes
from procgen_kit.plugins import attributes
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import locate_error
from procgen_kit.runs.checkpoints import Checkpoint, StoredOnce, instances_in
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.spec import RunSpec
from procgen_kit.training.loop import save_checkpoint, train_batch
from procgen_kit.training.run import TrainingRun

_ENVS, _TIME_STEPS, _BATCHES = 2, 8, 2
_MAX_WARM_UP_SECONDS = 20


def check_trains(experiment: Experiment, registry: PluginRegistry, origin: str) -> list[str]:
    """Train two tiny batches, and resume. Return training's notes, or raise `InputError`.

    A plugin may need its real batch size, so an error counts only if it recurs at that size.
    """
    settings = experiment.config
    tiny: dict[str, Any] = {
        "num_envs_per_env_runner": max(_ENVS, len(settings.env_config.games)),
        "rollout_fragment_length": min(_TIME_STEPS, settings.rollout_fragment_length),
        "overlap_sampling": False,
        **dict.fromkeys(settings.PERIODS, 1),
    }
    try:
        try:
            # An attribute that holds part of a batch grows with the batch.
            limit = attributes.MAX_BYTES * min(1, _ENVS * _TIME_STEPS / settings.batch_size)
            with mock.patch.object(attributes, "MAX_BYTES", limit):
                return _train_and_resume(experiment, registry, tiny)
        except Exception:
            return _train_and_resume(experiment, registry, {})
    except (Exception, SystemExit) as error:
        problem = locate_error(error, registry.submission)
        raise InputError(f"{origin}: this experiment cannot train. {problem}") from None


def _train_and_resume(
    experiment: Experiment, registry: PluginRegistry, changes: dict[str, Any]
) -> list[str]:
    stop = Stop(timesteps_total=None, training_iteration=10**9)
    short = experiment.with_config(
        changes | dict.fromkeys(TEST_INTERVALS), stop=stop, wandb=None, checkpoint_freq=0
    )
    with (
        tempfile.TemporaryDirectory() as scratch,
        redirect_stdout(None),
        chdir(registry.submission),
    ):
        folder = RunFolder(Path(scratch))
        folder.notes_file.touch()
        spec = RunSpec(short, registry, folder, 0, Path())
        with recording_notes(folder.notes_file), closing(TrainingRun(spec)) as run:
            _train_until_first_update(run)
            save_checkpoint(run, is_finished=False)
        TrainingRun(replace(spec, checkpoint=Checkpoint.open(folder.checkpoints()[-1]))).close()
        return read_notes(folder.notes_file)


def _train_until_first_update(run: TrainingRun) -> None:
    for _ in range(_BATCHES):
        train_batch(run)
    has_replay = any(instances_in(run.state.state_dict(budget_used=0), StoredOnce))
    deadline = time.monotonic() + _MAX_WARM_UP_SECONDS
    while has_replay and not run.checks.has_learnt:
        if train_batch(run)["done"] or time.monotonic() > deadline:
            note(f"no update was tried, as none came in {run.counters.steps:,} steps.")
            return
    run.checks.after_training()
