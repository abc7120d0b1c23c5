"""Keep on disk what a training has spent, so that no interruption can refund it."""

from pathlib import Path

from evaluator.documents.document import Document
from evaluator.documents.storage import Format
from evaluator.proxy.protocol import PhaseReport, Terms

LEDGER = Format("procgen-kit ledger", 1)

_RESERVED_FRACTION = 0.001  # Of each limit: 8,000 steps and 7.2 s under the full rules.
_MIN_RESERVED_STEPS, _MIN_RESERVED_SECONDS = 256, 2.0
_SECONDS_MARGIN = 1.0  # Several of the server's intervals between calls of `reserve`.


def read_ledger(path: Path) -> PhaseReport:
    return Document(LEDGER.read(path), str(path)).read_as(PhaseReport)


class Ledger:
    """A write-ahead record. Steps and seconds are written to disk before the agent gets them.

    They are reserved in blocks, because a durable write takes longer than a step. If the server is
    killed before it can `settle`, the unused part of the last block stays charged.
    """

    def __init__(self, path: Path, terms: Terms) -> None:
        self._path, self._terms = path, terms
        self.spent_before = read_ledger(path) if path.exists() else PhaseReport()
        """What the interrupted attempts at this training spent."""
        self._written = self.spent_before

    def covers(self, steps: int, seconds: float) -> bool:
        until = min(seconds + _SECONDS_MARGIN, self._terms.seconds)
        return steps <= self._written.steps and until <= self._written.seconds

    def reserve(self, report: PhaseReport, next_steps: int = 0) -> None:
        """Write `report`, with `next_steps` and a block of steps and of seconds added."""
        step_limit, time_limit = self._terms.steps or 0, self._terms.seconds
        steps = max(next_steps, _MIN_RESERVED_STEPS, int(_RESERVED_FRACTION * step_limit))
        seconds = max(_MIN_RESERVED_SECONDS, _RESERVED_FRACTION * time_limit)
        reserved = {
            "steps": min(report.steps + steps, step_limit),
            "seconds": min(report.seconds + seconds, time_limit),
        }
        self.settle(report.model_copy(update=reserved))

    def settle(self, report: PhaseReport) -> None:
        """Write `report` as it is."""
        LEDGER.write(self._path, report.model_dump(mode="json"))
        self._written = report
