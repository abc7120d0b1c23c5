"""Run `run.sh --setup`: once per evaluation, with network access, before any game is timed."""

import hashlib
import os
import platform
import re
import shutil
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from evaluator.documents.errors import Failure
from evaluator.documents.storage import cache_folder
from evaluator.judging.folder import EvaluationFolder, remove_folder
from evaluator.judging.task import INHERITED_VARIABLES, judge_variables
from evaluator.limits.capacity import usable_cpus
from evaluator.limits.host import MAX_AGENT_DISK_GB, HostMonitor, HostShortage
from evaluator.limits.process import Cancelled, CappedLog, SupervisedProcess
from evaluator.limits.sandbox import sandbox_command

# The environment variables that pip or uv may need to reach a package index.
_INSTALLER_VARIABLES = re.compile(r"(?i)(pip|uv)_.*|\w+_proxy|ssl_cert_\w+|\w+_ca_bundle")


class SetUpFailed(Failure):
    """`run.sh --setup` failed, took too long or left files that cannot be copied."""


def environment_for(submission: Path, cache: Path | None = None) -> Path:
    """Return the cached venv's path, keyed by Python's version and the requirements (or run.sh)."""
    digest = hashlib.sha256(sys.version.encode())
    patterns = ("requirements*.txt", "constraints.txt", "pyproject.toml")
    lists = [path for pattern in patterns for path in sorted(submission.glob(pattern))]
    for path in list(filter(Path.is_file, lists)) or [submission / "run.sh"]:
        digest.update(os.fsencode(f"\0{path.name}\0") + path.read_bytes())
    return (cache or cache_folder()).resolve() / "environments" / digest.hexdigest()[:16]


def library_versions(environment: Path) -> dict[str, Any]:
    """Return the judge's versions, and the submission's packages, without running its code."""
    found = environment.glob("lib/python*/site-packages/*.dist-info")
    packages = sorted(path.name.removesuffix(".dist-info") for path in found)
    return {"python": platform.python_version(), "numpy": np.__version__, "submission": packages}


def run_sh(submission: Path, flag: str) -> list[str]:
    """Return the command for run.sh, using bash if it lacks a `#!` line or the executable bit."""
    script = submission / "run.sh"
    executable = os.access(script, os.X_OK) and script.read_bytes().startswith(b"#!")
    return [*([] if executable else ["bash"]), "./run.sh", flag]


def set_up(
    evaluation: EvaluationFolder,
    environment: Path,
    hidden: Sequence[Path] | None = None,
    cancelled: threading.Event | None = None,
) -> None:
    """Run setup in `evaluation.prepared`. If `hidden` is given, a sandbox hides those paths."""
    plan = evaluation.record().plan
    prepared, scratch = evaluation.prepared, evaluation.path / "tmp"
    variables = dict(os.environ)
    sandbox: list[str] = []
    remove_folder(prepared)
    shutil.copytree(evaluation.snapshot, prepared, symlinks=True)
    if hidden is not None:
        remove_folder(scratch)
        for folder in (scratch, environment):
            folder.mkdir(parents=True, exist_ok=True)
        kept = [*INHERITED_VARIABLES, *filter(_INSTALLER_VARIABLES.fullmatch, variables)]
        variables = {name: variables[name] for name in variables if name in kept} | {"HOME": "/tmp"}
        hidden, writable = [evaluation.path, *hidden], [prepared, environment]
        sandbox = sandbox_command(scratch, hidden, [evaluation.judge], writable, network=True)
    environment.parent.mkdir(parents=True, exist_ok=True)
    host = HostMonitor(prepared, environment)
    host.check()
    deadline = time.monotonic() + plan.rules.setup_time
    log = CappedLog(evaluation.path / "setup.log", plan.rules.max_log_mb)
    with SupervisedProcess(
        run_sh(prepared, "--setup"),
        home=evaluation.judge,
        folder=prepared,
        variables=variables | judge_variables(evaluation.judge, plan.experiment, environment),
        cpus=usable_cpus(),
        log=log,
        sandbox=sandbox,
    ) as setup:
        while (status := setup.wait(0.2)) is None and time.monotonic() < deadline:
            if cancelled and cancelled.is_set():
                raise Cancelled
            host.check()
            if host.agent_filled_disk:
                break
    remove_folder(scratch)
    if not setup.started:
        raise Failure(f"run.sh --setup could not be started: {' '.join(log.last_lines())}")
    if problem := _find_problem(status, plan.rules.setup_time, prepared):
        host.check_after_failure()
        if host.memory_ran_out:
            raise HostShortage("the host ran out of memory in run.sh --setup. Free some memory.")
        if host.agent_filled_disk:
            problem = f"filled the disk with over {MAX_AGENT_DISK_GB} GB"
        lines = [f"run.sh --setup {problem}, so no game was judged. The end of its log:"]
        raise SetUpFailed("\n  ".join(lines + log.last_lines()))


def _find_problem(status: int | None, limit: float, prepared: Path) -> str | None:
    if status != 0:
        return f"exited with {status}" if status else f"took over {limit:g} s"
    for path in [prepared, *prepared.rglob("*")]:  # These files are copied for each run.
        plain = (path.is_file() or path.is_dir()) and os.access(path, os.R_OK)
        if not (plain or path.is_symlink()):
            return f"left {str(path.relative_to(prepared))!r}, which cannot be copied"
    return None
