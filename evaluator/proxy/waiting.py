"""Watch for the other end's next move, before going to sleep on the socket."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_WATCH_S = 0.0006
_SLEEPS_AFTER_A_MISS = 16


class Lookout:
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
