"""The wire between an agent and the env server. docs/judge.md specifies it.

A message is one packet on a Unix `SOCK_SEQPACKET` socket: a version byte, a kind byte, and a body.
Bodies are JSON, but for a step's, which is its actions. Frames come back through shared memory.
"""

import fcntl
import json
import math
import mmap
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from evaluator.games.interface import FRAME_SHAPE

VERSION = 1
MAX_MESSAGE = 32_768
ACTION = np.dtype("<i4")


class MessageKind(IntEnum):
    HELLO = 1
    OPEN = 2
    STEP = 3
    RESET = 4
    BUDGET = 5
    GET_STATE = 6
    SET_STATE = 7

    OK = 128
    SPENT = 129
    """The steps or the time have run out. The step was not taken."""
    REFUSED = 130
    """The request cannot be met, but breaks no rule."""
    BROKEN = 131
    """The request broke a rule, and the game has failed."""


def header(kind: MessageKind) -> bytes:
    return bytes((VERSION, kind))


def message(kind: MessageKind, **body: Any) -> bytes:
    return header(kind) + json.dumps(body).encode()


@contextmanager
def short_path(address: Path) -> Iterator[str]:
    """A name for `address` that fits the 107 bytes allowed to a socket's, however deep it lies."""
    folder = os.open(address.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{address.name}"
    finally:
        os.close(folder)


class SharedBuffer:
    """The shared memory in which the server shows N games. The server never reads it back."""

    def __init__(self, descriptor: int, count: int) -> None:
        memory = mmap.mmap(descriptor, self.size(count))
        frames_end = count * math.prod(FRAME_SHAPE)
        self.frames = np.ndarray((count, *FRAME_SHAPE), np.uint8, memory)
        self.rewards = np.ndarray(count, np.float32, memory, frames_end)
        self.ends = np.ndarray(count, np.bool_, memory, frames_end + 4 * count)
        self.live = np.ndarray(count, np.bool_, memory, frames_end + 5 * count)
        self.turn = memoryview(memory)[-1:]
        """Changes once a step is on the board, just before the reply is sent."""

    @staticmethod
    def size(count: int) -> int:
        return count * (math.prod(FRAME_SHAPE) + 6) + 1

    @classmethod
    def allocate(cls, count: int) -> int:
        """A sealed memfd: unlike a named block, it dies with its users and cannot be truncated."""
        descriptor = os.memfd_create("procgen-board", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, cls.size(count))
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
        return descriptor


T = TypeVar("T")

_WATCH_S = 0.0006
_SLEEPS_AFTER_A_MISS = 16


class SpinWait:
    """Waking an idle CPU takes as long as a step of one game, above all in a virtual machine.

    Where watching fails, because the other end is running a network or needs this very CPU, it is
    not tried for the next few waits.
    """

    def __init__(self) -> None:
        self._sleeps_owed = 0

    def watch(self, look: Callable[[], T]) -> T | None:
        """What `look` finds, if it finds something soon."""
        if self._sleeps_owed:
            self._sleeps_owed -= 1
            return None
        until = time.monotonic() + _WATCH_S
        while time.monotonic() < until:
            if found := look():
                return found
        self._sleeps_owed = _SLEEPS_AFTER_A_MISS
        return None
