"""Wait on sockets, without sleeping if the other end is about to answer."""

import select
import time

_POLL_S = 0.0004
_SLEEPS_AFTER_A_MISS = 16
_AT_ONCE = 32  # Room for so few is quicker to allocate.


class Waiter:
    """Waking an idle CPU takes as long as a step of one game, above all in a virtual machine.

    So it polls briefly first. Where that fails, because the other end is running a network or needs
    this very CPU, it sleeps at once for the next few waits.
    """

    def __init__(self) -> None:
        self.watched = select.epoll()
        self._sleeps_owed = 0

    def wait(self, seconds: float | None = None) -> list[tuple[int, int]]:
        """The descriptors that are ready, with their events."""
        if self._sleeps_owed:
            self._sleeps_owed -= 1
        else:
            until = time.monotonic() + _POLL_S
            while time.monotonic() < until:
                if ready := self.watched.poll(0, _AT_ONCE):
                    return ready
            self._sleeps_owed = _SLEEPS_AFTER_A_MISS
        return self.watched.poll(seconds, _AT_ONCE)
