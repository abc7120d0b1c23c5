"""Standard output and standard error: redirection to logs, and a reader that exits."""

import errno
import faulthandler
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

DUMP_STACKS = signal.SIGURG  # Ignored by default, so it is safe to send to any process.


def print_to_stderr(text: str) -> None:
    print(text, file=sys.stderr)


class _TolerantFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):  # A closed pipe, a closed terminal.
                raise
            return len(data)


def open_output(descriptor: int, close: bool = True) -> TextIO:
    """An unbuffered text stream that discards its text once nothing reads it, as after `| head`."""
    file = _TolerantFile(descriptor, "w", closefd=close)
    return io.TextIOWrapper(file, errors="backslashreplace", write_through=True)


def tolerate_closed_outputs() -> None:
    """Keep a closed pipe or terminal from stopping this process."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if getattr(sys, name) is None:  # Closed before the start, as by `>&-`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            os.set_inheritable(descriptor, True)
        setattr(sys, name, open_output(descriptor, close=False))


def enable_stack_dumps() -> None:
    """Write every thread's stack to standard error on a crash, and on `DUMP_STACKS`."""
    faulthandler.enable(2)
    faulthandler.register(DUMP_STACKS, 2)


def flush_open_files() -> None:
    """Flush what plugins wrote to files left open, as a child process skips Python's clean-up."""
    gc.unfreeze()  # `gc.get_objects` omits frozen objects.
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                each.flush()


def redirect(output: Path, errors: Path) -> None:
    """Append all that this process prints, from C libraries too, to these two files."""
    for stream, descriptor, path in ((sys.stdout, 1, output), (sys.stderr, 2, errors)):
        stream.flush()
        with path.open("a") as log:
            os.dup2(log.fileno(), descriptor)


@contextmanager
def redirected(output: Path, errors: Path) -> Iterator[None]:
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    redirect(output, errors)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
