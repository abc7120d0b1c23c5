"""Train an experiment.

examples:
  procgen-kit train -f experiments/smoke.yaml --rollout
  procgen-kit train --set config.env_config.env_name=bigfish --set config.lr=1e-4
  procgen-kit train --resume --set stop.time_total_s=14400
"""

import argparse
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from evaluator.documents.errors import Failure, InputError
from procgen_kit.cli import arguments, legacy, rollout, sweep
from procgen_kit.cli.arguments import shown
from procgen_kit.cli.display import Display, watching
from procgen_kit.experiment.file import with_overrides
from procgen_kit.experiment.space import is_sweep
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.reports.tables import duration
from procgen_kit.rllib.job import Job
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.logs import redirected
from procgen_kit.runs.progress import Progress
from procgen_kit.runs.pulse import INTERRUPTED
from procgen_kit.runs.starting import Request, Start, named_run, new_run, resumed_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_experiment(parser)
    arguments.add_overrides(parser)
    origin = parser.add_mutually_exclusive_group()
    origin.add_argument(
        "--resume",
        nargs="?",
        const="",
        metavar="RUN",
        help="go on with the experiment's latest run, or with the run in this folder",
    )
    origin.add_argument(
        "--restore", type=Path, metavar="CHECKPOINT", help="start a new run from this checkpoint"
    )
    parser.add_argument(
        "--seed", type=arguments.whole, metavar="N", help="sets config.seed, and the rollout's"
    )
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--ray-address", metavar="ADDRESS", help="train on a running Ray cluster")
    place.add_argument(
        "--debug", action="store_true", help="train in this one process, for a debugger"
    )
    parser.add_argument("--rollout", action="store_true", help="then play the run")
    rollout.add_play_arguments(parser.add_argument_group("with --rollout"))
    legacy.add_train_arguments(parser)


def run(options: argparse.Namespace) -> int:
    started = time.time()
    legacy.apply_train_arguments(options)
    if not options.resume and is_sweep(
        with_overrides(arguments.chosen_experiment(options)[1], options.overrides)
    ):
        return _as_sweep(options)
    if options.rollout:
        rollout.check_play_arguments(options)
    elif flag := rollout.first_play_argument(options):
        raise InputError(
            f"{flag} is for playing a checkpoint: add --rollout. "
            "To limit training, use --set stop.timesteps_total=N."
        )
    catalogue = Catalogue(arguments.submission_folder(options))
    start = _start(options, catalogue)
    checkpoint = start.checkpoint.path.resolve() if start.checkpoint else None
    job = Job(start.experiment, catalogue.submission, start.run, start.seed, started, checkpoint)
    with start.run.locked(), _stopping_on_signals(start.run) as received:
        start.record(started)
        _announce(start)
        _train(job, options)
    progress = Progress.read(start.run)
    _conclude(progress, start)
    if received or progress.reason == INTERRUPTED:
        return 128 + (received[0] if received else signal.SIGINT)
    if options.rollout:
        rollout.play([start.run.path], [], options, catalogue)
    return 0


def _as_sweep(options: argparse.Namespace) -> int:
    if options.debug or options.restore or options.seed is not None:
        raise InputError("this experiment is a sweep, which takes no --debug, --restore or --seed.")
    if options.rollout:
        rollout.check_play_arguments(options)
    return sweep.run(
        argparse.Namespace(**vars(options) | {"out": None, "dry_run": False, "storage": None})
    )


def _start(options: argparse.Namespace, catalogue: Catalogue) -> Start:
    run, name = named_run(Path(options.resume)) if options.resume else None, options.experiment_name
    if run:  # It knows its own experiment.
        record = run.record()
        options.file, name = options.file or shown(Path(record["file"])), name or record["name"]
    seed = [] if options.seed is None else [f"config.seed={options.seed}"]
    file, outputs = arguments.experiment_file(options), arguments.outputs_folder(options)
    request = Request(file, name, options.overrides + seed, outputs)
    with Display(plain=options.debug) as display:
        display.show(None, f"Checking {file} and loading its plugins", topic="checking")
        if options.resume is None:
            return new_run(request, catalogue, options.restore)
        return resumed_run(request, catalogue, run)


def _announce(start: Start) -> None:
    print(f"Training {start.experiment}, seed {start.seed}")
    print(f"Run folder: {shown(start.run.path)}")
    if start.checkpoint:
        print(f"Going on from step {start.checkpoint.steps:,}: {shown(start.checkpoint.path)}")
    for change in start.changes:
        print(f"Changed {change}")
    for note in start.experiment.notes:
        print(f"Note: {note}")


def _train(job: Job, options: argparse.Namespace) -> None:
    from procgen_kit.rllib.training import train_here, train_under_tune

    try:
        with Display(plain=options.debug) as display, watching(job.run, job.experiment, display):
            if options.debug:
                train_here(job)
            else:
                with redirected(job.run.errors_log):
                    train_under_tune(job, options.ray_address)
    except Failure as failure:
        lines = [f"Training failed: {failure}", f"Details: {shown(job.run.errors_log)}"]
        lines += [f"Last good checkpoint: {shown(path)}" for path in job.run.checkpoints()[-1:]]
        raise Failure("\n".join(lines)) from None


def _conclude(progress: Progress, start: Start) -> None:
    where = f"at {progress.steps:,} steps, after {duration(progress.seconds)}"
    if progress.reason == INTERRUPTED:
        folder = shlex.quote(str(shown(start.run.path)))
        print(f"Interrupted {where}. To go on: ./run.sh --train --resume {folder}")
    elif start.checkpoint and progress.steps == start.checkpoint.steps:
        print(f"Already at stop.{progress.reason}. To go on, raise it by a batch or more.")
    else:
        print(f"Reached stop.{progress.reason} {where}.")
    print(f"Checkpoint: {shown(start.run.checkpoints()[-1])}", flush=True)


@contextmanager
def _stopping_on_signals(run: RunFolder) -> Iterator[list[int]]:
    """The first signal asks training to save and stop. A second Ctrl-C does not wait for that."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        # Programs that pass a signal on, such as `timeout`, can deliver it twice at once.
        if (
            number == signal.SIGINT
            and received
            and time.time() > run.stop_request.stat().st_mtime + 0.5
        ):
            raise KeyboardInterrupt
        received.append(number)
        run.stop_request.touch()

    with ExitStack() as stack:
        stack.callback(run.stop_request.unlink, missing_ok=True)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield received
