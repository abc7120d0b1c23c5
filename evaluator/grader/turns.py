"""Fair turns between teams: which submission starts next, and whose run gets a free machine."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from evaluator.grader.database import Database, State, Submission
from evaluator.limits.process import Cancelled


def queued_in_turn(records: Database) -> list[Submission]:
    """Return the queued submissions in the order in which they will start.

    Every team's first comes before any team's second. Among those, an interrupted submission goes
    first, and then the team whose last turn is longest ago.
    """
    last_turn = records.last_starts()
    positions: Counter[int] = Counter()
    keyed = []
    for entry in records.submissions(state=State.QUEUED, final=None):
        key = positions[entry.team], not entry.started, last_turn[entry.team], entry.id
        keyed.append((key, entry))
        positions[entry.team] += 1
    return [entry for _, entry in sorted(keyed, key=lambda pair: pair[0])]


def count_ahead(records: Database, submission: Submission) -> int:
    order = [entry.id for entry in queued_in_turn(records)]
    running = records.submissions(state=State.RUNNING, final=None)
    return len(running) + order.index(submission.id) if submission.id in order else 0


class FairSemaphore:
    """A semaphore that admits the team with the fewest holders, and then the longest waiter."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        """May be changed at any time. Lowering it interrupts no holder."""
        self._changed = threading.Condition()
        self._holders: Counter[int] = Counter()
        self._waiting: dict[int, int] = {}  # The team of each ticket.
        self._tickets = itertools.count()

    @contextmanager
    def turn(self, team: int, cancelled: threading.Event) -> Iterator[None]:
        self._acquire(team, cancelled)
        try:
            yield
        finally:
            with self._changed:
                self._holders[team] -= 1
                self._changed.notify_all()

    def _acquire(self, team: int, cancelled: threading.Event) -> None:
        with self._changed:
            self._waiting[ticket := next(self._tickets)] = team
            while not (cancelled.is_set() or self._may_enter(ticket)):
                self._changed.wait(0.5)
            del self._waiting[ticket]
            self._changed.notify_all()
            if cancelled.is_set():
                raise Cancelled
            self._holders[team] += 1

    def _may_enter(self, ticket: int) -> bool:
        if self._holders.total() >= self.capacity:
            return False
        return ticket == min(self._waiting, key=lambda t: (self._holders[self._waiting[t]], t))
