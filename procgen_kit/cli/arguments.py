"""Arguments that several commands share, and what they default to."""

import argparse
import math
import os
from pathlib import Path

from evaluator.proxy.server_process import PACKAGE_ROOT
from evaluator.rules.rules import TRACKS
from procgen_kit.agents.submission import find_submission, named_submission
from procgen_kit.experiment.file import ExperimentFile, experiment_path, read_experiment
from procgen_kit.notes import note
from procgen_kit.streams import print_to_stderr


def non_negative(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise argparse.ArgumentTypeError(f"should be a number, 0 or more, not {text!r}")
    return number


def whole(text: str, least: int = 0, most: int = 2**64 - 1) -> int:
    """Parse a whole number, which may also be written as `8e6` or `8_000_000`."""
    try:
        number = int(text) if text.isdigit() else float(text)
    except ValueError:
        number = math.nan
    if number > most:
        raise argparse.ArgumentTypeError(f"should be at most {most:,}, not {text!r:.40}")
    if not (number >= least and float(number).is_integer()):
        raise argparse.ArgumentTypeError(f"should be a whole number, {least} or more, not {text!r}")
    return int(number)


def positive(text: str) -> int:
    return whole(text, least=1)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="change one of the experiment's keys, as in config.lr=1e-4; may be repeated",
    )


def add_experiment(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f",
        "--config-file",
        type=Path,
        dest="file",
        help="the experiment (default: $EXPERIMENT, or the one that aicrowd.json names)",
    )
    parser.add_argument(
        "--experiment-name",
        metavar="NAME",
        help="pick one of the file's experiments, or store its runs under another name",
    )
    add_local_dir(parser)


def add_local_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--local-dir",
        type=Path,
        metavar="DIR",
        help="where runs are kept (default: $OUTPUTS_DIR, or outputs/)",
    )


def add_experiment_to_check(parser: argparse.ArgumentParser) -> None:
    file_help = "the experiment (default: $EXPERIMENT, or what aicrowd.json names)"
    parser.add_argument("file", type=Path, nargs="?", help=file_help)
    parser.add_argument("--experiment-name", metavar="NAME", help="pick one of the file's several")
    add_overrides(parser)


def add_remote(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remote", help="the git remote (default: grader, or else origin)")
    parser.add_argument("--folder", type=Path, metavar="DIR", help="default: this submission")


def repository_folder(options: argparse.Namespace) -> Path:
    """Return the submission's folder, with a note if the user is in another git repository."""
    folder = submission_folder(options)
    if not options.folder and Path(".git").exists() and not folder.samefile("."):
        note(f"this acts on {folder}. For this folder, add --folder .", say=print_to_stderr)
    return folder


def own_folder(options: argparse.Namespace) -> Path:
    """Return the folder whose run.sh was called, or else the one that this kit runs from."""
    return Path(named_submission(options.submission) or PACKAGE_ROOT).resolve()


def submission_folder(options: argparse.Namespace) -> Path:
    given = getattr(options, "folder", None) or options.submission
    return find_submission(given, needs_manifest=False)


def experiment_file(options: argparse.Namespace, track: str = TRACKS[0]) -> Path:
    return experiment_path(options.file, submission_folder(options), track)


def chosen_experiment(options: argparse.Namespace, track: str = TRACKS[0]) -> ExperimentFile:
    return read_experiment(experiment_file(options, track), options.experiment_name)


def outputs_folder(options: argparse.Namespace) -> Path:
    given = options.local_dir or os.environ.get("OUTPUTS_DIR")
    return Path(given or submission_folder(options) / "outputs").resolve()
