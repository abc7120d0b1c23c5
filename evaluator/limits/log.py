"""A log that keeps its start and its end, and no more than a set size."""

import re
from pathlib import Path
from typing import Self


class CappedLog:
    def __init__(self, path: Path, most_mb: float) -> None:
        self._file = path.open("wb", buffering=0)
        most = int(most_mb * 1e6)
        self._end_size = min(most // 2, 100_000)
        self._start_size = max(0, most - self._end_size - 100)
        self._end, self._total = b"", 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        unwritten = self._total - self._start_size
        if unwritten > len(self._end):
            self._file.write(f"\n[{unwritten - len(self._end):,} bytes left out]\n".encode())
        if unwritten > 0:
            self._file.write(self._end[-unwritten:])
        self._file.close()

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk[: max(0, self._start_size - self._total)])
        self._total += len(chunk)
        self._end = (self._end + chunk)[-self._end_size :]

    def last_lines(self, count: int = 12) -> list[str]:
        """With control characters removed, so that they are safe to print."""
        lines = self._end.decode(errors="replace").splitlines()
        cleaned = (re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line).rstrip()[:300] for line in lines)
        return list(filter(None, cleaned))[-count:]
