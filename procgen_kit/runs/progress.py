"""`progress.json`: what training is doing now, for the command that shows it and waits for it."""

import dataclasses
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from evaluator.documents.storing import Format
from procgen_kit.plugins.blame import blame
from procgen_kit.runs.folder import RunFolder

PROGRESS = Format("procgen-kit progress", 1)


@dataclass(frozen=True)
class Progress:
    phase: str = "starting"
    """starting, sampling, learning, testing, and at last stopped or failed."""
    phase_done: float = 0.0
    steps: int = 0
    seconds: float = 0.0
    steps_per_second: float | None = None
    seconds_left: float | None = None
    mean_return: float | None = None
    reason: str | None = None
    """The key of `stop` that ended the run, or `interrupted`; for a failure, what went wrong."""

    def write(self, run: RunFolder) -> None:
        PROGRESS.write(run.path / "progress.json", dataclasses.asdict(self), durable=False)

    @classmethod
    def read(cls, run: RunFolder) -> "Progress":
        return cls(**PROGRESS.read(run.path / "progress.json"))


@contextmanager
def reporting_failure(run: RunFolder, submission: Path) -> Iterator[None]:
    """Leave one plain line for the command to show, in place of Ray's nested tracebacks."""
    try:
        yield
    except Exception as error:
        with run.errors_log.open("a") as log:
            traceback.print_exc(file=log)
        Progress("failed", reason=blame(error, submission)).write(run)
        raise
