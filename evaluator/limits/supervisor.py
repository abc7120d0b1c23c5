"""Run a command, and kill its descendants when it ends: `python supervisor.py CPUS CMD...`.

The supervisor is a subreaper, so daemonised descendants become its children. Any line on its
standard input sends SIGTERM to the command, and end of input kills every descendant. The input also
ends when the judge dies, for any reason. In a sandbox, the supervisor is PID 1.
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
"""The supervisor's first output byte. Any later failure is the command's, not the sandbox's."""

_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36


def reap_children() -> dict[int, int] | None:
    """Return {PID: exit status} of the children that exited, or None if there are no children."""
    ended: dict[int, int] = {}
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    except ChildProcessError:
        return ended or None
    return ended


def wait_for_command(pid: int) -> int:
    """Wait for the command. After SIGTERM, also wait for its children, which may be saving."""
    status = -signal.SIGKILL.value
    sigterm_sent = False
    while (ended := reap_children()) is not None:
        status = ended.get(pid, status)
        if pid in ended and not sigterm_sent:
            break
        if select.select([0], [], [], 0.05)[0]:
            if not os.read(0, 100):
                break
            sigterm_sent = True
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGTERM)
    return status


def kill_descendants() -> None:
    while reap_children() is not None:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def main() -> int:
    cpus, *command = sys.argv[1:]
    os.sched_setaffinity(0, map(int, cpus.split(",")))
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # Stops the command from attaching with ptrace.
    os.write(1, STARTED)
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    try:
        status = wait_for_command(process.pid)
    finally:
        kill_descendants()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
