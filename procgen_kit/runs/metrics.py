"""A run's metrics: one JSON line a batch, and the same numbers as TensorBoard events."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evaluator.documents.storage import atomic_file

METRICS_VERSION = 2


class MetricsLog:
    def __init__(self, folder: Path, from_step: int) -> None:
        """Open the log. Rows after `from_step` (unsaved work) move to `metrics.undone.jsonl`."""
        from tensorboardX import SummaryWriter

        self._path = folder / "metrics.jsonl"
        self._path.touch()
        self._move_unsaved_rows(from_step)
        self._events = SummaryWriter(str(folder), purge_step=from_step + 1)

    def append(self, row: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({"version": METRICS_VERSION, **_finite(row)}) + "\n")
        for name, value in scalars(row):
            self._events.add_scalar(name, value, row["timesteps_total"])
        self._events.flush()

    def close(self) -> None:
        self._events.close()

    def _move_unsaved_rows(self, from_step: int) -> None:
        kept: list[bytes] = []
        undone: list[bytes] = []
        for line in self._path.read_bytes().splitlines():
            row = _parse(line)
            (kept if row and row["timesteps_total"] <= from_step else undone).append(line + b"\n")
        if undone:
            with self._path.with_name("metrics.undone.jsonl").open("ab") as file:
                file.writelines(undone)
        with atomic_file(self._path) as rewritten:
            rewritten.writelines(kept)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The rows written so far. An incomplete line is skipped."""
    return list(filter(None, map(_parse, (folder / "metrics.jsonl").read_bytes().splitlines())))


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row: dict[str, Any] = json.loads(line)
    except ValueError:
        return None
    return row


def _finite(value: Any) -> Any:
    """Replace NaN and infinity with None, since they are not valid JSON."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def scalars(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from scalars(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            yield f"{prefix}{key}", value
