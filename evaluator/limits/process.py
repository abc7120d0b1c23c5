"""A log that keeps its start and its end, and no more than a set size."""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from evaluator.limits.supervisor import STARTED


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


class SupervisedProcess:
    """On leaving the `with` block, the command and all its descendants are dead."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        home: Path,
        folder: Path,
        variables: Mapping[str, str],
        cpus: Iterable[int],
        log: CappedLog,
        sandbox: Sequence[str] = (),
    ) -> None:
        """`home` holds the `evaluator` package, and `sandbox` is a command to run the rest in."""
        script = home / "evaluator/limits/supervisor.py"
        if not script.exists():  # An evaluation that release 0.1.0 began has that release's copy.
            script = script.with_name("warden.py")
        supervisor = [sys.executable, "-I", str(script), ",".join(map(str, cpus))]
        self.process = subprocess.Popen(
            [*sandbox, *supervisor, *command],
            cwd=folder,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,  # So that a kill aimed at the judge's group spares the warden.
        )
        self.started = self.warned = False
        self._copier = threading.Thread(target=self._copy, args=(log,), daemon=True)
        self._copier.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        self.process.wait()
        self._copier.join(timeout=5)

    def wait(self, seconds: float) -> int | None:
        """The exit status, or None if it is still running after `seconds`."""
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(seconds)
        return None

    def warn(self) -> None:
        """Send SIGTERM to the command's process group, once."""
        assert self.process.stdin
        if not self.warned:
            self.warned = True
            with suppress(BrokenPipeError):
                self.process.stdin.write(b"warn\n")

    def _copy(self, log: CappedLog) -> None:
        assert self.process.stdout
        with self.process.stdout as output, log:
            while chunk := os.read(output.fileno(), 65536):
                if not self.started and STARTED in chunk:
                    self.started, chunk = True, chunk.replace(STARTED, b"", 1)
                log.write(chunk)
