"""Runs one command, and sees that none of its descendants outlives it: `python warden.py CPUS CMD`.

The warden is a subreaper, so a daemonised child becomes its own. It takes orders on standard input:
any line warns the command with SIGTERM, and the end of input kills everything. That end also comes
when the judge dies, however it dies. In a sandbox, the warden is process 1.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

STARTED = b"\0"
"""The first of its output. From then on, a failure is the command's and not the sandbox's."""

_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36


def reap() -> dict[int, int] | None:
    """The exit status of each child that has ended; None if there are no children at all."""
    ended: dict[int, int] = {}
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    except ChildProcessError:
        return ended or None
    return ended


def watch(command: int) -> int:
    """Wait for the command's end; after a warning, for its children's too, who may be saving."""
    status, warned = -signal.SIGKILL.value, False
    while (ended := reap()) is not None:
        status = ended.get(command, status)
        if command in ended and not warned:
            break
        if select.select([0], [], [], 0.05)[0]:
            if not os.read(0, 100):
                break
            warned = True
            with suppress(ProcessLookupError):
                os.killpg(command, signal.SIGTERM)
    return status


def kill_descendants() -> None:
    while reap() is not None:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def main() -> int:
    cpus, *command = sys.argv[1:]
    os.sched_setaffinity(0, map(int, cpus.split(",")))
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # Or the command could attach to this process.
    os.write(1, STARTED)
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    try:
        status = watch(process.pid)
    finally:
        kill_descendants()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
