"""Find out in seconds whether an experiment can train, save a checkpoint and load it again."""

import tempfile
from contextlib import chdir, closing, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluator.documents.errors import InputError
from procgen_kit.experiment.experiment import Experiment, Stop
from procgen_kit.experiment.settings import TEST_INTERVALS
from procgen_kit.notes import read_notes, recording_notes
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import locate_error
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.spec import RunSpec
from procgen_kit.training.loop import train_to_limit
from procgen_kit.training.run import TrainingRun

_ENVS, _TIME_STEPS, _BATCHES = 2, 8, 2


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
            return _train_and_resume(experiment, registry, tiny)
        except Exception:
            return _train_and_resume(experiment, registry, {})
    except (Exception, SystemExit) as error:
        problem = locate_error(error, registry.submission)
        raise InputError(f"{origin}: this experiment cannot train. {problem}") from None


def _train_and_resume(
    experiment: Experiment, registry: PluginRegistry, changes: dict[str, Any]
) -> list[str]:
    stop = Stop(timesteps_total=None, training_iteration=_BATCHES)
    short = experiment.with_config(changes | dict.fromkeys(TEST_INTERVALS), stop=stop, wandb=None)
    with (
        tempfile.TemporaryDirectory() as scratch,
        redirect_stdout(None),
        chdir(registry.submission),
    ):
        folder = RunFolder(Path(scratch))
        folder.notes_file.touch()
        spec = RunSpec(short, registry, folder, 0, Path())
        with recording_notes(folder.notes_file), closing(TrainingRun(spec)) as run:
            train_to_limit(run)
        TrainingRun(replace(spec, checkpoint=Checkpoint.open(folder.checkpoints()[-1]))).close()
        return read_notes(folder.notes_file)
