"""A command under the warden, with its output in a log of bounded size."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from evaluator.limits.log import CappedLog
from evaluator.limits.warden import STARTED

WARDEN = Path("evaluator", "limits", "warden.py")


class Guarded:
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
        warden = [sys.executable, "-I", str(home / WARDEN), ",".join(map(str, cpus))]
        self.process = subprocess.Popen(
            [*sandbox, *warden, *command],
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
