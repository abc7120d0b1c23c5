"""Train an experiment.

examples:
  procgen-kit train -f experiments/smoke.yaml --rollout
  procgen-kit train --set config.env_config.env_name=bigfish --set config.lr=1e-4
  procgen-kit train --resume --set stop.time_total_s=14400
"""

import argparse
import os
import shlex
import signal
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from evaluator.documents.document import Document
from evaluator.documents.errors import Failure, InputError
from evaluator.documents.text import display_path, format_duration
from evaluator.games.library import RESUME_VARIABLE, under_judge
from procgen_kit.cli import arguments, legacy, rollout, sweep
from procgen_kit.cli.display import ProgressDisplay, plain_console, showing_progress
from procgen_kit.experiment.file import ExperimentFile, with_overrides
from procgen_kit.experiment.space import is_sweep
from procgen_kit.notes import note, recording_notes
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.runs.folder import RUN_LINK_VARIABLE, RunFolder
from procgen_kit.runs.monitor import INTERRUPTED, Progress, TrainingFailed
from procgen_kit.runs.spec import RunSpec, latest_run, named_run, new_run, resumed_run
from procgen_kit.training.watchdog import stop_signals, supervise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_experiment(parser)
    arguments.add_overrides(parser)
    origin = parser.add_mutually_exclusive_group()
    origin.add_argument(
        "--resume",
        nargs="?",
        const="",
        metavar="RUN",
        help="continue the experiment's latest run, or the run in this folder",
    )
    origin.add_argument(
        "--restore", type=Path, metavar="CHECKPOINT", help="start a new run from this checkpoint"
    )
    origin.add_argument(
        "--fine-tune",
        type=Path,
        metavar="CHECKPOINT",
        help="start a new run from this checkpoint's weights, with fresh counters and schedules",
    )
    parser.add_argument(
        "--seed", type=arguments.whole, metavar="N", help="sets config.seed and the rollout's seed"
    )
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--ray-address", metavar="ADDRESS", help="train on a running Ray cluster")
    place.add_argument(
        "--debug", action="store_true", help="train in this one process, for a debugger"
    )
    parser.add_argument("--rollout", action="store_true", help="after training, roll the run out")
    rollout.add_play_arguments(parser.add_argument_group("with --rollout"))
    legacy.add_train_arguments(parser)


def run(options: argparse.Namespace) -> int:
    started = time.time()
    legacy.apply_train_arguments(options)
    resumed = named_run(Path(options.resume)) if options.resume else None
    if resumed:  # The run records which experiment it came from.
        record = resumed.record()
        options.file = options.file or display_path(Path(record["file"]))
        options.experiment_name = options.experiment_name or record["name"]
    file = arguments.chosen_experiment(options)
    if options.rollout:
        rollout.check_play_arguments(options)
    if not resumed and is_sweep(with_overrides(file.document, options.overrides)):
        return _run_as_sweep(options)
    if not options.rollout and (flag := rollout.first_play_argument(options)):
        raise InputError(
            f"{flag} is for playing a checkpoint: add --rollout. "
            "To limit training, use --set stop.timesteps_total=N."
        )
    work = partial(_train_and_roll_out, options, file, resumed, started)
    try:
        return work() if options.debug else supervise(work, "fork", forward_signals=True)
    except TrainingFailed as failure:
        if not failure.run:  # The process died before training began, or during the rollout.
            raise
        lines = [f"Training failed: {failure}", f"Details: {display_path(failure.run.errors_log)}"]
        for path in failure.run.checkpoints()[-1:]:
            lines.append(f"Last good checkpoint: {display_path(path)}")
        raise Failure("\n".join(lines)) from None
    finally:
        plain_console().show_cursor()  # A killed child's progress bar leaves the cursor hidden.


def _run_as_sweep(options: argparse.Namespace) -> int:
    if options.debug or options.restore or options.fine_tune or options.seed is not None:
        raise InputError(
            "this experiment is a sweep, which takes no --debug, --restore, --fine-tune or --seed."
        )
    return sweep.run(
        argparse.Namespace(**vars(options) | {"out": None, "dry_run": False, "storage": None})
    )


def _train_and_roll_out(
    options: argparse.Namespace, file: ExperimentFile, resumed: RunFolder | None, started: float
) -> int:
    spec = _make_spec(options, file, resumed)
    if options.rollout:
        _check_can_roll_out(spec, options)
    remote_runners = spec.experiment.config.num_env_runners > 0 and not options.debug
    spec = replace(spec, started=started, remote_runners=remote_runners)
    from procgen_kit.training.launch import train

    with ExitStack() as stack:
        stack.enter_context(spec.run.locked())
        stack.callback(spec.run.stop_request.unlink, missing_ok=True)
        spec.record()
        received = stack.enter_context(stop_signals(lambda _: spec.run.stop_request.touch()))
        _announce(spec)
        with ProgressDisplay(plain=options.debug) as display, showing_progress(spec, display):
            train(spec, options.ray_address, options.debug)
    progress = Progress.read(spec.run)
    _conclude(progress, spec)
    if received or progress.reason == INTERRUPTED:
        return 128 + (received[0] if received else signal.SIGINT)
    if options.rollout:
        rollout.roll_out_and_report([spec.run.path], [], options, spec.registry)
    return 0


def _check_can_roll_out(spec: RunSpec, options: argparse.Namespace) -> None:
    experiment = Document(spec.experiment.resolved(), spec.experiment.name)
    try:
        rollout.check_can_play(experiment, spec.experiment.rollout.ensemble, options)
    except InputError:
        if not any(spec.run.path.iterdir()):  # It was made for this run, which will not start.
            spec.run.path.rmdir()
        raise


def _make_spec(
    options: argparse.Namespace, file: ExperimentFile, resumed: RunFolder | None
) -> RunSpec:
    registry = PluginRegistry(arguments.submission_folder(options))
    outputs = arguments.outputs_folder(options)
    overrides = list(options.overrides)
    if options.seed is not None:
        overrides.append(f"config.seed={options.seed}")
    with ProgressDisplay(plain=options.debug) as display:
        display.show(None, f"Checking {file.path} and loading its plugins", topic="checking")
        if options.resume is None and not _judge_asks_to_resume(outputs / file.name):
            return new_run(file, overrides, outputs, registry, options.restore, options.fine_tune)
        run = resumed or latest_run(file, overrides, outputs)
        return resumed_run(file, overrides, run, registry)


def _judge_asks_to_resume(runs: Path) -> bool:
    """Whether this is an evaluation's interrupted training, and there is a checkpoint to resume."""
    interrupted = under_judge() and RESUME_VARIABLE in os.environ
    return interrupted and any(run.checkpoints() for run in RunFolder.newest_first(runs))


def _announce(spec: RunSpec) -> None:
    print(f"Training {spec.experiment}, seed {spec.seed}")
    print(f"Run folder: {display_path(spec.run.path)}")
    if link := os.environ.pop(RUN_LINK_VARIABLE, None):
        Path(link).symlink_to(spec.run.path.resolve())
    if checkpoint := spec.checkpoint:
        print(f"Continuing from step {checkpoint.steps:,}: {display_path(checkpoint.path)}")
    elif spec.weights_from:
        print(f"Fine-tuning the weights of {display_path(spec.weights_from)}")
    for change in spec.changes:
        print(f"Changed {change}")
    with recording_notes(spec.run.notes_file):
        for text in spec.experiment.notes:
            note(text)


def _conclude(progress: Progress, spec: RunSpec) -> None:
    where = f"at {progress.steps:,} steps, after {format_duration(progress.seconds)}"
    if progress.reason == INTERRUPTED:
        folder = shlex.quote(str(display_path(spec.run.path)))
        print(f"Interrupted {where}. To continue: ./run.sh --train --resume {folder}")
    elif spec.checkpoint and progress.steps == spec.checkpoint.steps:
        print(f"Already at stop.{progress.reason}. To continue, raise it by a batch or more.")
    elif not progress.steps and not under_judge():  # The judge can still score the checkpoint.
        raise Failure(f"Training took no step: stop.{progress.reason} came first. Raise it.")
    else:
        print(f"Reached stop.{progress.reason} {where}.")
    print(f"Checkpoint: {display_path(spec.run.checkpoints()[-1])}", flush=True)
