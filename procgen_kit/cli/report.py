"""Make figures, tables and an HTML page from runs, sweeps and evaluations, finished or not.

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
    parser.add_argument("--title", default="Procgen results", help="the page's title")
    parser.add_argument("--videos", action="store_true", help="record videos of the best method")
    parser.set_defaults(local_dir=None)


def run(options: argparse.Namespace) -> int:
    if not (folder := options.out):
        candidates = dated_names(arguments.outputs_folder(options) / "reports", "report")
        folder = next(path for path in candidates if not path.exists())
    found = RunLoader(options.paths)
    if not found.methods:
        raise InputError("\n".join([*found.notes, "No run has a result yet. Try again later."]))
    claim_folder(folder, "Name a new folder with --out.")
    from procgen_kit.reports.paper.page import ranked, write_report

    methods = ranked([Method(name, runs) for name, runs in found.methods.items()])
    if options.videos:
        submission = arguments.submission_folder(options)
        found.notes += _record_videos(methods[0], folder / "videos", submission)
    write_report(folder, methods, found.notes, options.title)
    for note in found.notes:
        print(f"Note: {note}")
    runs = sum(len(each.runs) for each in methods)
    page = display_path(folder.resolve() / "index.html")
    print(f"{pluralise(runs, 'run')} of {pluralise(len(methods), 'method')}: {page}")
    return 0


def _record_videos(method: Method, folder: Path, submission: Path) -> list[str]:
    """Record one episode of each game's first run, in a subprocess. Return a note per failure."""
    notes = []
    for game, (first, *_) in method.games.items():
        if not RunFolder(first.path).checkpoints():
            notes.append(f"{game} has no video: its run's folder has no checkpoint.")
            continue
        print(f"Recording a video of {game}", flush=True)
        command = [sys.executable, str(submission / "rollout.py"), str(first.path), "--episodes=1"]
        # Discard the result, so that this one episode is not counted among the run's rollouts.
        with tempfile.TemporaryDirectory() as scratch:
            command += [f"--video-dir={folder}", f"--out={scratch}/rollout.json"]
            done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            notes.append(f"{game} has no video: {done.stderr.strip()[-300:]}")
    return notes
