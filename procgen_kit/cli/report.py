"""Make figures, tables and a page from runs, sweeps and evaluations, finished or not.

examples:
  procgen-kit report outputs/quick outputs/ppg
  procgen-kit report evaluations/1a2b3c4d --videos --out figures --title "My agent"
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from evaluator.documents.errors import InputError
from evaluator.documents.storage import claim_folder
from procgen_kit.cli import arguments
from procgen_kit.cli.arguments import display_path
from procgen_kit.reports.paper.methods import Method
from procgen_kit.reports.paper.run_loader import RunLoader
from procgen_kit.reports.tables import pluralise
from procgen_kit.runs.folder import RunFolder, dated_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", type=Path, nargs="+", metavar="PATH", help="folders to search")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder (default: in outputs/reports/)"
    )
    parser.add_argument("--title", default="Procgen results", help="of the page")
    parser.add_argument("--videos", action="store_true", help="film the best method on each game")
    parser.set_defaults(local_dir=None)


def run(options: argparse.Namespace) -> int:
    folder = options.out or next(
        path
        for path in dated_names(arguments.outputs_folder(options) / "reports", "report")
        if not path.exists()
    )
    found = RunLoader(options.paths)
    if not found.methods:
        raise InputError("\n".join([*found.notes, "No run has a result yet. Try again later."]))
    claim_folder(folder, "Name a new folder with --out.")
    from procgen_kit.reports.paper.page import ranked, write_report

    methods = ranked([Method(name, runs) for name, runs in found.methods.items()])
    if options.videos:
        found.notes += _film(methods[0], folder / "videos", arguments.submission_folder(options))
    write_report(folder, methods, found.notes, options.title)
    for note in found.notes:
        print(f"Note: {note}")
    runs, page = (
        sum(len(each.runs) for each in methods),
        display_path(folder.resolve() / "index.html"),
    )
    print(f"{pluralise(runs, 'run')} of {pluralise(len(methods), 'method')}: {page}")
    return 0


def _film(method: Method, folder: Path, submission: Path) -> list[str]:
    """One episode of each game's first run, in a process of its own. Returns what went wrong."""
    notes = []
    for game, (first, *_) in method.games.items():
        if not RunFolder(first.path).checkpoints():
            notes.append(f"{game} is not filmed: its run has no checkpoint here.")
            continue
        print(f"Filming {game}", flush=True)
        with (
            tempfile.TemporaryDirectory() as scratch
        ):  # So that it counts as no rollout of the run.
            command = [
                sys.executable,
                str(submission / "rollout.py"),
                str(first.path),
                "--episodes=1",
            ]
            command += [f"--video-dir={folder}", f"--out={scratch}/rollout.json"]
            done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            notes.append(f"{game} is not filmed: {done.stderr.strip()[-300:]}")
    return notes
