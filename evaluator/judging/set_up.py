"""`run.sh --setup`: once for an evaluation, with the network, before any game's clock starts."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from evaluator.documents.errors import Failure
from evaluator.documents.storage import cache_folder
from evaluator.judging.folder import EvaluationFolder, remove_folder
from evaluator.judging.task import PASSED_ON, shared_variables
from evaluator.limits.process import CappedLog, SupervisedProcess
from evaluator.limits.sandbox import sandbox_command

# What an installer needs to reach its packages.
_FOR_INSTALLERS = re.compile(r"(?i)(pip|uv)_.*|\w+_proxy|ssl_cert_\w+|\w+_ca_bundle")


class SetUpFailed(Failure):
    """The submission's own set-up failed."""


def environment_for(submission: Path, cache: Path | None = None) -> Path:
    """Submissions share one if they have the same requirements; or, with none, the same run.sh."""
    digest = hashlib.sha256(sys.version.encode())
    patterns = ("requirements*.txt", "constraints.txt", "pyproject.toml")
    lists = [path for pattern in patterns for path in sorted(submission.glob(pattern))]
    for path in list(filter(Path.is_file, lists)) or [submission / "run.sh"]:
        digest.update(os.fsencode(f"\0{path.name}\0") + path.read_bytes())
    return (cache or cache_folder()).resolve() / "environments" / digest.hexdigest()[:16]


def run_sh(submission: Path, flag: str) -> list[str]:
    """A file from a zip or from Windows has lost its executable bit. Some never had a `#!`."""
    script = submission / "run.sh"
    executable = os.access(script, os.X_OK) and script.read_bytes().startswith(b"#!")
    return [*([] if executable else ["bash"]), "./run.sh", flag]


def set_up(
    evaluation: EvaluationFolder, environment: Path, hidden: Sequence[Path] | None = None
) -> None:
    """Make `evaluation.prepared`. With `hidden`, in a sandbox that does not see those folders."""
    record, prepared, scratch = evaluation.record(), evaluation.prepared, evaluation.path / "tmp"
    rules, variables, sandbox = record.plan.rules, dict(os.environ), []
    remove_folder(prepared)
    shutil.copytree(evaluation.snapshot, prepared, symlinks=True)
    if hidden is not None:
        remove_folder(scratch)
        for folder in (scratch, environment):
            folder.mkdir(parents=True, exist_ok=True)
        variables = {
            name: value
            for name, value in variables.items()
            if name in PASSED_ON or _FOR_INSTALLERS.fullmatch(name)
        } | {"HOME": "/tmp"}
        hidden, writable = [evaluation.path, *hidden], [prepared, environment]
        sandbox = sandbox_command(scratch, hidden, [evaluation.judge], writable, network=True)
    log = CappedLog(evaluation.path / "setup.log", rules.max_log_mb)
    with SupervisedProcess(
        run_sh(prepared, "--setup"),
        home=evaluation.judge,
        folder=prepared,
        variables=variables | shared_variables(evaluation, record, environment),
        cpus=os.sched_getaffinity(0),
        log=log,
        sandbox=sandbox,
    ) as setup:
        status = setup.wait(rules.setup_time)
    remove_folder(scratch)
    if not setup.started:
        raise Failure(f"run.sh --setup could not be started: {' '.join(log.last_lines())}")
    if what := _what_went_wrong(status, rules.setup_time, prepared):
        lines = [f"run.sh --setup {what}, so no game was judged. The end of its log:"]
        raise SetUpFailed("\n  ".join(lines + log.last_lines()))


def _what_went_wrong(status: int | None, limit: float, prepared: Path) -> str | None:
    if status != 0:
        return f"exited with {status}" if status else f"took over {limit:g} s"
    for path in [prepared, *prepared.rglob("*")]:  # Each game gets a copy of these.
        plain = (path.is_file() or path.is_dir()) and os.access(path, os.R_OK)
        if not (plain or path.is_symlink()):
            return f"left {str(path.relative_to(prepared))!r}, which cannot be copied"
    return None
