"""Try a plugin's code in a forked process, so that it changes no global, log file or socket."""

import fcntl
import io
import os
import pickle
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch

from evaluator.documents.errors import Failure

T = TypeVar("T")
_MAX_SECONDS = 60


def without_side_effects(function: Callable[[], T]) -> T:
    """Return `function()`, or raise `Failure` with its error."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, pickle.dumps(_outcome(function, kept_descriptor=writing)))
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    result = pickle.loads(answer) if answer else Failure(f"it crashed, or took {_MAX_SECONDS} s")
    if isinstance(result, Failure):
        raise result
    return result


def _outcome(function: Callable[[], T], kept_descriptor: int) -> T | Failure:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_MAX_SECONDS)
    torch.set_num_threads(1)  # The parent's OpenMP threads do not exist here.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(each.name) for each in Path("/proc/self/fd").iterdir()} - {
        kept_descriptor
    }:
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                os.dup2(null, descriptor)
    real_open = open

    def open_for_reading(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        return real_open(
            os.devnull if set(mode) & set("wa+") else file, mode, *arguments, **options
        )

    with (
        mock.patch("builtins.open", open_for_reading),
        mock.patch.object(io, "open", open_for_reading),
    ):
        try:
            return function()
        except Exception as error:
            return Failure(f"{type(error).__name__}: {error}")
