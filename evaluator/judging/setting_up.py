"""`run.sh --setup`: once for an evaluation, with the network, before any game's clock starts."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

from evaluator.documents.errors import Failure
from evaluator.judging.folder import EvaluationFolder, Record, remove
from evaluator.judging.task import shared_variables
from evaluator.limits.guarded import Guarded
from evaluator.limits.log import CappedLog


def environment_for(submission: Path) -> Path:
    """Submissions share one if they have the same requirements; or, with none, the same run.sh."""
    digest = hashlib.sha256(sys.version.encode())
    patterns = ("requirements*.txt", "constraints.txt", "pyproject.toml")
    lists = [path for pattern in patterns for path in sorted(submission.glob(pattern))]
    for path in lists or [submission / "run.sh"]:
        digest.update(os.fsencode(f"\0{path.name}\0") + path.read_bytes())
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.environ.get("PROCGEN_KIT_CACHE") or user_cache / "procgen-kit")
    return cache.resolve() / "environments" / digest.hexdigest()[:16]


def run_sh(submission: Path, flag: str) -> list[str]:
    """A file from a zip or from Windows has lost its executable bit."""
    executable = os.access(submission / "run.sh", os.X_OK)
    return [*([] if executable else ["bash"]), "./run.sh", flag]


def set_up(evaluation: EvaluationFolder, record: Record) -> Path:
    """Make `evaluation.prepared`, and return the environment's folder."""
    rules, environment = record.plan.rules, environment_for(evaluation.snapshot)
    remove(evaluation.prepared)
    shutil.copytree(evaluation.snapshot, evaluation.prepared, symlinks=True)
    log = CappedLog(evaluation.path / "setup.log", rules.max_log_mb)
    with Guarded(
        run_sh(evaluation.prepared, "--setup"),
        home=evaluation.judge,
        folder=evaluation.prepared,
        variables=os.environ | shared_variables(evaluation, record, environment),
        cpus=os.sched_getaffinity(0),
        log=log,
    ) as setup:
        status = setup.wait(rules.setup_time)
    if status != 0:
        what = f"exited with {status}" if status else f"took over {rules.setup_time:g} s"
        lines = [f"run.sh --setup {what}, so no game was judged. The end of its log:"]
        raise Failure("\n  ".join(lines + log.last_lines()))
    return environment
