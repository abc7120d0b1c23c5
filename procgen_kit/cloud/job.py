"""`python -m procgen_kit.cloud.job STORAGE ORDERS FIRST`: the entry point of an AWS Batch job.

The copy of this file in the Docker image downloads the sweep's code, and restarts from that code.
ORDERS is the key of the task list under STORAGE. A job's task is number FIRST + its array index.
"""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evaluator.documents.errors import Failure
from procgen_kit.cloud.batch import ORDERS, SIGTERM_EXIT_STATUS
from procgen_kit.plugins.libraries import before_importing_ray
from procgen_kit.runs.folder import RunFolder
from procgen_kit.sweeps.stage_task import StageTask, run_stage_task
from procgen_kit.sweeps.storage import S3


def download_and_restart(storage: str, key: str, first: str) -> None:
    folder = Path(tempfile.mkdtemp(prefix="procgen-kit-job-"))
    S3(storage).fetch(key, folder)
    shutil.unpack_archive(folder / "code.zip", folder / "code")
    arguments = [storage, key, first, str(folder)]
    command = [sys.executable, "-P", "-m", "procgen_kit.cloud.job", *arguments]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": str(folder / "code")})


def run_task(storage: str, first: int, folder: Path) -> int:
    before_importing_ray()
    orders = ORDERS.read(folder / "orders.json")
    task = StageTask(**orders["legs"][first + int(os.environ.get("AWS_BATCH_JOB_ARRAY_INDEX", 0))])
    print(f"{task.name}: {storage}/{task.key}", flush=True)
    code = folder / "code"  # A fork server would load RLlib before the run can choose TensorFlow.
    outcome = run_stage_task(task, storage, code, orders["cpus"], _saving_on_sigterm, "spawn")
    print(outcome or "Saved, and stopped early. The next attempt continues from here.")
    return SIGTERM_EXIT_STATUS if not outcome else int(bool(outcome.failure))


@contextmanager
def _saving_on_sigterm(run: RunFolder) -> Iterator[None]:
    """On SIGTERM, create the run's `stop` file every second, since a starting run deletes it."""

    def request_stop(number: int, frame: object) -> None:
        run.stop_request.touch()
        signal.alarm(1)

    for number in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, request_stop)
    try:
        yield
    finally:
        for number in (signal.SIGTERM, signal.SIGALRM):  # The final upload to S3 must finish.
            signal.signal(number, signal.SIG_IGN)
        run.stop_request.unlink(missing_ok=True)


if __name__ == "__main__":
    try:
        if len(sys.argv) == 4:
            download_and_restart(*sys.argv[1:])
        sys.exit(run_task(sys.argv[1], int(sys.argv[3]), Path(sys.argv[4])))
    except Failure as failure:
        sys.exit(str(failure))
