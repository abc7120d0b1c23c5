"""Train in a child process, so that the parent can explain a crash and end a hang.

Plugins are imported in the child, never before the fork. A plugin may use CUDA or torch's
thread pool as it is imported, and neither survives a fork.
"""

import atexit
import math
import multiprocessing
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from evaluator.documents.errors import Failure
from procgen_kit.plugins.scan import plugin_location
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.monitor import Progress, TrainingFailed, fail_run
from procgen_kit.runs.spec import RunSpec
from procgen_kit.streams import DUMP_STACKS, enable_stack_dumps, flush_open_files

GRACE_S = 20.0
"""How long a run that should have stopped may report no progress."""
_GRACE_FACTORS = {"starting": 3, "stopped": 15}  # A stopped run may still be uploading to W&B.
_POLL_S = 0.25
_to_parent: Connection | None = None


class ProcessDied(TrainingFailed):
    """The child ended without raising an exception."""


def supervise(work: Callable[[], Any], start_method: str, forward_signals: bool = False) -> Any:
    """Return what `work` returns in a child process, or raise its `Failure`.

    The child's process group is killed when this call ends. If a forwarded signal ends the child,
    the result is the exit status that a shell gives for that signal.
    """
    context: Any = multiprocessing.get_context(start_method)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run_child, args=(work, sender, dict(os.environ)))
    with receiver, sender, ExitStack() as stack:
        child.start()
        stack.callback(_kill, child)
        received: list[int] = []
        if forward_signals:
            received = stack.enter_context(stop_signals(lambda n: os.kill(child.pid, n)))
            on_ctrl_z = signal.signal(signal.SIGTSTP, lambda *_: _suspend_with(child.pid))
            stack.callback(signal.signal, signal.SIGTSTP, on_ctrl_z)
        return _wait_for_result(child, receiver, received)


@contextmanager
def watched(spec: RunSpec) -> Iterator[None]:
    """Ask the parent to watch this run. Standard error must already go to its `errors.log`."""
    assert _to_parent
    time_limit = spec.experiment.stop.time_total_s or math.inf
    _to_parent.send(("watch", _RunWatch(spec.run, spec.registry.submission, time_limit)))
    try:
        yield
    finally:
        _to_parent.send(("watch", None))


@contextmanager
def stop_signals(on_signal: Callable[[int], object]) -> Iterator[list[int]]:
    """Pass SIGINT, SIGTERM and SIGHUP to `on_signal`, and list them. A second Ctrl-C raises."""
    received: list[int] = []
    received_at: list[float] = []
    owner = os.getpid()

    def handle(number: int, frame: object) -> None:
        if os.getpid() != owner:  # A process that a plugin forked has inherited this handler.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        # Programs that pass a signal on, such as `timeout`, can deliver it twice at once.
        if number == signal.SIGINT and received and time.monotonic() > received_at[0] + 0.5:
            raise KeyboardInterrupt
        received_at.append(time.monotonic())
        received.append(number)
        with suppress(ProcessLookupError):
            on_signal(number)

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield received


class _RunWatch:
    """Decides from `progress.json` whether a run hangs, and finds where it hung or crashed."""

    def __init__(self, run: RunFolder, submission: Path, time_limit: float) -> None:
        self.run = run
        self._submission = submission
        self._time_limit = time_limit
        self._log_start = run.errors_log.stat().st_size
        self._progress = Progress()
        # Counted in polls, so that time spent suspended does not count.
        self._silent_s = self._longest_silence_s = self._overdue_s = 0.0

    def hangs(self, signalled: bool) -> bool:
        """Whether the run is overdue and has stopped reporting progress. Call it once per poll."""
        self._silent_s += _POLL_S
        if (progress := Progress.read(self.run)) != self._progress:
            if self._progress.phase != "starting":
                self._longest_silence_s = max(self._longest_silence_s, self._silent_s)
            self._progress = progress
            self._silent_s = 0
        late = progress.seconds + self._silent_s > self._time_limit
        if signalled or late or self.run.stop_request.exists():
            self._overdue_s += _POLL_S
        grace = GRACE_S * _GRACE_FACTORS.get(progress.phase, 1)
        grace = max(grace, 2 * self._longest_silence_s)  # So that a slow run is not killed.
        if (waited := min(self._silent_s, self._overdue_s)) == GRACE_S / 4:
            print(f"Waiting up to {grace - waited:.0f} s more for the run to stop.", flush=True)
        return waited > grace

    def location(self) -> str:
        """Return " at file:line" for the innermost plugin frame dumped to `errors.log`, or ""."""
        dumps = self.run.errors_log.read_bytes()[self._log_start :].decode(errors="replace")
        frames = re.findall(r'^  File "(.*)", line (\d+) in ', dumps, re.MULTILINE)
        place = plugin_location(frames, self._submission)
        return f" at {place}" if place else ""


def _wait_for_result(child: Any, receiver: Connection, received: list[int]) -> Any:
    watch: _RunWatch | None = None
    while child.is_alive() or receiver.poll():
        if receiver.poll(_POLL_S):
            match receiver.recv():
                case "watch", watch:
                    pass
                case "result", result:
                    return result
                case "error", error:
                    raise error
        elif watch and watch.hangs(signalled=bool(received)):
            _dump_stacks(child.pid)
            reason = f"it was stuck{watch.location()} when it should have stopped, and was killed."
            _kill(child)
            raise fail_run(watch.run, reason)
    if -child.exitcode in received:
        return 128 - child.exitcode
    cause = f"with exit status {child.exitcode}."
    if child.exitcode == -signal.SIGKILL:
        cause = "of SIGKILL. The usual cause is a lack of memory: try a smaller batch."
    elif child.exitcode < 0:
        cause = f"of a signal: {signal.strsignal(-child.exitcode)}."
    if not watch:
        raise ProcessDied(f"The process died {cause}", None)
    raise fail_run(watch.run, f"the training process died{watch.location()} {cause}", ProcessDied)


def _run_child(work: Callable[[], Any], sender: Connection, variables: dict[str, str]) -> None:
    global _to_parent
    _to_parent = sender
    os.environ.update(variables)  # The fork server's variables may name an earlier task's GPU.
    multiprocessing.set_start_method(None, force=True)  # Plugins get Python's default method.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # Let this group write to the terminal.
    # The sentinel pipe closes when the parent ends, even by `kill -9`. The group is then killed.
    parent: Any = multiprocessing.parent_process()
    with subprocess.Popen(["sh", "-c", "read -r _; kill -KILL 0"], stdin=parent.sentinel) as shell:
        shell.returncode = 0  # Do not wait for it.
    enable_stack_dumps()
    atexit._clear()  # Drop the parent's handlers. Those that plugins register are run below.
    try:
        message = "result", work()
    except (Failure, KeyboardInterrupt) as error:
        message = "error", error
    atexit._run_exitfuncs()
    flush_open_files()
    sender.send(message)


def _dump_stacks(pid: int) -> None:
    """Make a process and its descendants, such as env runners, write their stacks to the log."""
    with suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            process.send_signal(DUMP_STACKS)
            time.sleep(_POLL_S)  # So that the dumps do not interleave.


def _suspend_with(group: int) -> None:
    os.killpg(group, signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGSTOP)
    os.killpg(group, signal.SIGCONT)


def _kill(child: Any) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.kill()  # It may not have made its group yet.
    child.join()
