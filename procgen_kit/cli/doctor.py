"""Check that this machine can train and evaluate, and name the fix for whatever it lacks.

examples:
  procgen-kit doctor
  procgen-kit doctor --local-dir /scratch/runs
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from evaluator.documents.errors import InputError
from evaluator.documents.storage import cache_folder
from evaluator.games import library
from evaluator.limits import gpu, sandbox
from procgen_kit.cli import arguments

_GB = 10**9


class Finding(NamedTuple):
    state: Literal["ok", "note", "fault"]
    """Training works despite a note, and not despite a fault."""
    text: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_local_dir(parser)


def run(options: argparse.Namespace) -> int:
    try:
        outputs = arguments.outputs_folder(options)
    except InputError:  # Outside a submission, the machine can still be checked.
        outputs = Path.cwd()
    faults = 0
    for topic, finding in _findings(outputs):
        print(f"{finding.state:<6} {topic:<14} {finding.text}", flush=True)
        faults += finding.state == "fault"
    return 1 if faults else 0


def _findings(outputs: Path) -> Iterator[tuple[str, Finding]]:
    yield "Python", _python()
    yield "engine", _engine()
    yield "GPU", _gpu()
    yield "compiler", _compiler()
    yield "shared memory", _room(Path("/dev/shm"), 1, "Under Docker, pass --shm-size=2g.")
    elsewhere = "Name another folder in --local-dir or OUTPUTS_DIR."
    yield "disk for runs", _room(outputs, 2, elsewhere, needed=True)
    yield "disk for cache", _room(cache_folder(), 10, "Name another folder in PROCGEN_KIT_CACHE.")
    yield "isolation", _isolation()


def _python() -> Finding:
    version = platform.python_version()
    if sys.version_info[:2] in ((3, 11), (3, 12)):
        return Finding("ok", f"{version} at {sys.executable}")
    return Finding(
        "note", f"the pinned libraries are not tested on {version}. Use Python 3.11 or 3.12."
    )


def _engine() -> Finding:
    command = library.engine_check_command(sys.executable)
    trial = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if not trial.returncode:
        return Finding("ok", "it loads, and opens a game")
    *before, why = trial.stderr.strip().splitlines() or [f"it ended with status {trial.returncode}"]
    text = f"{why} (docs/setup.md says where the engine is kept)"
    from_pip = [line for line in before if line.startswith("ERROR") or "module named pip" in line]
    return Finding("fault", " ".join([*from_pip[-1:], text]))


def _gpu() -> Finding:
    if not (cards := gpu.list_gpus()):
        fix = "If there is one, check NVIDIA's driver (nvidia-smi) and CUDA_VISIBLE_DEVICES."
        return Finding("note", f"none found, so training uses the CPU. {fix}")
    import torch

    names = ", ".join(card.name for card in cards)
    if torch.cuda.is_available():
        return Finding("ok", names)
    fix = "Update NVIDIA's driver, or install a CUDA build of torch that suits it."
    return Finding("note", f"torch {torch.__version__} cannot use the {names}. {fix}")


def _compiler() -> Finding:
    if path := shutil.which("gcc"):
        return Finding("ok", path)
    return Finding("note", "no gcc, so a CPU trains more slowly. Run: sudo apt-get install gcc")


def _room(folder: Path, wanted_gb: int, fix: str, needed: bool = False) -> Finding:
    folder = folder.absolute()
    there = next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110
    if not (there.is_dir() and os.access(there, os.W_OK)):
        return Finding("fault" if needed else "note", f"{folder} cannot be written. {fix}")
    free = shutil.disk_usage(there).free / _GB
    text = f"{free:.1f} GB free for {folder}"
    if free < wanted_gb:
        return Finding("note", f"{text}, where {wanted_gb} is advised. {fix}")
    return Finding("ok", text)


def _isolation() -> Finding:
    if why := sandbox.why_unavailable():
        return Finding("note", f"agents cannot be isolated: {why}. See docs/judge.md.")
    return Finding("ok", "bubblewrap makes a sandbox")
