"""Train from Python, by running the `train` command in a process of its own.

The caller may already have used torch's threads or CUDA, which do not survive the fork that
training's watchdog needs. A new process also sees the latest edits to the plugins.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evaluator.documents.errors import Failure, InputError
from evaluator.proxy.server_process import PACKAGE_ROOT
from procgen_kit.agents.submission import PathLike, find_submission
from procgen_kit.experiment.file import (
    as_overrides,
    experiment_path,
    read_experiment,
    with_overrides,
)
from procgen_kit.experiment.space import is_sweep
from procgen_kit.runs.folder import RUN_LINK_VARIABLE


def train(
    experiment: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    seed: int | None = None,
    fine_tune: PathLike | None = None,
    resume: PathLike | None = None,
    outputs: PathLike | None = None,
    submission: PathLike | None = None,
) -> Path:
    """Train until the experiment's limits, printing the progress, and return the run's folder."""
    if fine_tune and resume:
        raise InputError("fine_tune starts a new run, and resume continues one. Pass only one.")
    flags = {
        "--config-file": experiment,
        "--seed": seed,
        "--fine-tune": fine_tune,
        "--resume": resume,
        "--local-dir": outputs,
    }
    arguments = [f"{flag}={value}" for flag, value in flags.items() if value is not None]
    changes = as_overrides(overrides or {})
    arguments += [f"--set={each}" for each in changes]
    near = map(Path, filter(None, [experiment, resume]))
    folder = find_submission(submission, *near, PACKAGE_ROOT)
    if not resume:
        _refuse_sweep(experiment, changes, folder)
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "run")
        _run_train_command(arguments, folder, link)
        if not link.is_symlink():
            raise Failure(
                f"{folder}: training has finished, but this folder's copy of the kit is too old "
                "to say where. Upgrade it: procgen-kit init --upgrade DIR"
            )
        return link.readlink()


def _refuse_sweep(experiment: PathLike | None, changes: list[str], submission: Path) -> None:
    path = experiment_path(experiment, submission)
    if is_sweep(with_overrides(read_experiment(path).document, changes)):
        raise InputError(f"{path}: this is a sweep, not one run. Run it with ./run.sh sweep.")


def _run_train_command(arguments: list[str], submission: Path, link: Path) -> None:
    """Print the command's output. An interrupt makes training save, and is re-raised."""
    paths = [str(PACKAGE_ROOT), os.environ.get("PYTHONPATH")]
    variables = {
        "PROCGEN_KIT_SUBMISSION": str(submission),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        RUN_LINK_VARIABLE: str(link),
        "PYTHONUNBUFFERED": "1",
        "TTY_COMPATIBLE": "0",  # Jupyter sets FORCE_COLOR, which would animate the progress bar.
    }
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "procgen_kit", "train", *arguments],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=errors,
            errors="replace",
        ) as process:
            assert process.stdout
            try:
                for line in process.stdout:
                    print(line, end="", flush=True)
            except KeyboardInterrupt:
                process.send_signal(signal.SIGTERM)  # A second SIGINT would skip the checkpoint.
                print(process.communicate()[0], end="")
                raise
        errors.seek(0)
        message = errors.read()
    if process.returncode:
        raise Failure(message.strip() or f"training ended with exit status {process.returncode}.")
    print(message, end="", file=sys.stderr)
