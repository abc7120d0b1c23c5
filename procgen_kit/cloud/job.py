"""`python -m procgen_kit.cloud.job STORAGE ORDERS FIRST`: what each of Batch's jobs runs.

The image's copy of this file fetches the sweep's own code, and hands over to that one's.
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
from procgen_kit.cloud.batch import ORDERS, STOPPED
from procgen_kit.plugins.libraries import before_importing_ray
from procgen_kit.runs.folder import RunFolder
from procgen_kit.sweeps.stage_task import StageTask, run_stage_task
from procgen_kit.sweeps.storage import S3


def fetch_and_hand_over(storage: str, key: str, first: str) -> None:
    folder = Path(tempfile.mkdtemp(prefix="procgen-kit-job-"))
    S3(storage).fetch(key, folder)
    shutil.unpack_archive(folder / "code.zip", folder / "code")
    command = [
        sys.executable,
        "-P",
        "-m",
        "procgen_kit.cloud.job",
        storage,
        key,
        first,
        str(folder),
    ]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": str(folder / "code")})


def work(storage: str, first: int, folder: Path) -> int:
    before_importing_ray()
    orders = ORDERS.read(folder / "orders.json")
    task = StageTask(**orders["legs"][first + int(os.environ.get("AWS_BATCH_JOB_ARRAY_INDEX", 0))])
    print(f"{task.name}: {storage}/{task.key}", flush=True)
    outcome = run_stage_task(task, storage, folder / "code", orders["cpus"], _saving_on_sigterm)
    print(outcome or "Saved, and stopped early. The next attempt continues from here.")
    return STOPPED if not outcome else int(bool(outcome.failure))


@contextmanager
def _saving_on_sigterm(run: RunFolder) -> Iterator[None]:
    """It asks every second, since a run that is only starting forgets an earlier request."""

    def ask(number: int, frame: object) -> None:
        run.stop_request.touch()
        signal.alarm(1)

    for number in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, ask)
    try:
        yield
    finally:
        for number in (signal.SIGTERM, signal.SIGALRM):  # The last copy to S3 is still to be made.
            signal.signal(number, signal.SIG_IGN)
        run.stop_request.unlink(missing_ok=True)


if __name__ == "__main__":
    try:
        if len(sys.argv) == 4:
            fetch_and_hand_over(*sys.argv[1:])
        sys.exit(work(sys.argv[1], int(sys.argv[3]), Path(sys.argv[4])))
    except Failure as failure:
        sys.exit(str(failure))
