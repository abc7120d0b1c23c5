"""Check that this machine can train and evaluate, and print the fix for each problem found.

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
from typing import Literal

from evaluator.documents.errors import InputError
from evaluator.documents.storage import cache_folder
from evaluator.games import library
from evaluator.limits import gpu, sandbox
from procgen_kit.cli import arguments
from procgen_kit.install.environment import supported_pythons

# A check's state and message. An error prevents training; a note does not.
Finding = tuple[Literal["ok", "note", "error"], str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_local_dir(parser)


def run(options: argparse.Namespace) -> int:
    try:
        outputs = arguments.outputs_folder(options)
    except InputError:  # Outside a submission, the machine can still be checked.
        outputs = Path.cwd()
    errors = 0
    for topic, (state, text) in _run_checks(outputs):
        print(f"{state:<6} {topic:<14} {text}", flush=True)
        errors += state == "error"
    return 1 if errors else 0


def _run_checks(outputs: Path) -> Iterator[tuple[str, Finding]]:
    yield "Python", _check_python()
    yield "engine", _check_engine()
    yield "GPU", _check_gpu()
    if gcc := shutil.which("gcc"):
        yield "compiler", ("ok", gcc)
    else:
        yield "compiler", ("note", "no gcc, so CPU training is slow. Run: sudo apt-get install gcc")
    yield "shared memory", _check_space(Path("/dev/shm"), 1, "Under Docker, pass --shm-size=2g.")
    fix = "Set --local-dir or OUTPUTS_DIR to another folder."
    yield "disk for runs", _check_space(outputs, 2, fix, required=True)
    yield "disk for cache", _check_space(cache_folder(), 10, "Point PROCGEN_KIT_CACHE elsewhere.")
    if reason := sandbox.why_unavailable():
        yield "isolation", ("note", f"agents cannot be isolated: {reason}. See docs/judge.md.")
    else:
        yield "isolation", ("ok", "bubblewrap can create a sandbox")


def _check_python() -> Finding:
    version, supported = platform.python_version(), supported_pythons()
    if version.rpartition(".")[0] in supported:
        return "ok", f"{version} at {sys.executable}"
    fix = f"Use {supported[-1]} to {supported[0]}."
    return "note", f"the pinned libraries are untested on {version}. {fix}"


def _check_engine() -> Finding:
    command = library.engine_check_command(sys.executable)
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return "ok", "the engine loads and starts a game"
    *log, reason = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
    text = f"{reason} (see docs/setup.md for where the engine is stored)"
    pip_errors = [line for line in log if line.startswith("ERROR") or "module named pip" in line]
    return "error", " ".join([*pip_errors[-1:], text])


def _check_gpu() -> Finding:
    from procgen_kit.learning.execution.gpu_check import check_gpus

    status = check_gpus("torch")
    if status.usable:
        names = ", ".join(card.name for card in gpu.list_gpus()) or "a CUDA device"
        return "ok", f"torch ran a kernel on {names}"
    if status.problem:
        return "note", f"training uses the CPU, because {status.problem}"
    fix = "If you have a GPU, check NVIDIA's driver (nvidia-smi) and CUDA_VISIBLE_DEVICES."
    return "note", f"none found, so training uses the CPU. {fix}"


def _check_space(folder: Path, advised_gb: int, fix: str, required: bool = False) -> Finding:
    folder = folder.absolute()
    existing = next(filter(os.path.exists, (folder, *folder.parents)))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return "error" if required else "note", f"{folder} cannot be written. {fix}"
    free = shutil.disk_usage(existing).free / 1e9
    text = f"{free:.1f} GB free for {folder}"
    if free < advised_gb:
        return "note", f"{text}, but {advised_gb} GB is recommended. {fix}"
    return "ok", text
