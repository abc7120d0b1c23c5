"""Make figures, tables and an HTML page from runs, sweeps and evaluations, finished or not.

examples:
  procgen-kit report outputs/cpu outputs/ppg
  procgen-kit report evaluations/1a2b3c4d --videos --out figures --title "My agent"
  procgen-kit report outputs/cpu outputs/ppg --name cpu=PPO --name ppg=PPG --order PPO PPG
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from evaluator.documents.storage import claim_folder
from evaluator.documents.text import display_path, pluralise
from procgen_kit.cli import arguments
from procgen_kit.notes import note
from procgen_kit.reports.paper.sections import count_runs, make_sections
from procgen_kit.results.methods import Method, ranked
from procgen_kit.results.run_loader import RunLoader
from procgen_kit.runs.folder import RunFolder, dated_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", type=Path, nargs="+", metavar="PATH", help="folders to search")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder (default: in outputs/reports/)"
    )
    parser.add_argument("--title", default="Procgen results", help="the page's title")
    parser.add_argument(
        "--name",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="rename a method (repeatable)",
    )
    parser.add_argument(
        "--order",
        action="extend",
        nargs="+",
        default=[],
        metavar="METHOD",
        help="show these methods first, by their new names (default: best first)",
    )
    parser.add_argument("--videos", action="store_true", help="record videos of the best method")
    parser.set_defaults(local_dir=None)


def run(options: argparse.Namespace) -> int:
    if not (folder := options.out):
        candidates = dated_names(arguments.outputs_folder(options) / "reports", "report")
        folder = next(path for path in candidates if not path.exists())
    submission = arguments.submission_folder(options) if options.videos else None
    page = make_report(
        options.paths, folder, options.title, options.order, options.name, submission
    )
    print(f"Figures and tables: {display_path(page.resolve())}")
    return 0


def make_report(
    paths: list[Path],
    folder: Path,
    title: str,
    order: Sequence[str] = (),
    renames: Sequence[str] = (),
    videos_with: Path | None = None,
) -> Path:
    """Claim `folder`, write the report, print its notes, and return the page's path.

    `renames` holds `OLD=NEW` texts. If `videos_with` is a submission, it records videos.
    """
    found = RunLoader(paths, renames)
    found.require_runs()
    sections = make_sections(found, order)
    claim_folder(folder, "Name a new folder with --out.")
    from procgen_kit.reports.paper.page import write_report

    notes = list(found.notes)
    for section in sections:
        own = list(section.notes())
        if videos_with:
            best, videos = ranked(section.methods)[0], folder / f"videos{section.suffix}"
            own += _record_videos(best, videos, videos_with)
        notes += [f"In {section.mode} mode: {note}" if section.suffix else note for note in own]
    page = write_report(folder, sections, notes, title)
    for text in notes:
        note(text)
    runs = pluralise(count_runs(sections), "run")
    print(f"{runs} of {pluralise(len(found.methods), 'method')}.")
    return page


def _record_videos(method: Method, folder: Path, submission: Path) -> list[str]:
    """Record one episode of each game's first run, in a subprocess. Return a note per failure."""
    notes = []
    for game, (first, *_) in method.games.items():
        if not RunFolder(first.path).checkpoints():
            notes.append(f"{game} has no video: its run's folder has no checkpoint.")
            continue
        print(f"Recording a video of {game}", flush=True)
        command = [sys.executable, str(submission / "rollout.py"), str(first.path), "--episodes=1"]
        if first.all_games:
            command.append(f"--set=config.env_config.env_name={game}")
        # Discard the result, so that this one episode is not counted among the run's rollouts.
        with tempfile.TemporaryDirectory() as scratch:
            command += [f"--video-dir={folder}", f"--out={scratch}/rollout.json"]
            done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            notes.append(f"{game} has no video: {done.stderr.strip()[-300:]}")
    return notes
