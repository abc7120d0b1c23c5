"""The rules of play, applied to each request. Nothing here trusts the agent."""

import math
import os
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluator.documents.errors import Failure
from evaluator.games import library
from evaluator.games.engine import LocalSource
from evaluator.games.interface import Budget, BudgetSpent, Games, RuleBroken, episodes_per_slot
from evaluator.games.settings import GameSettings
from evaluator.proxy.protocol import SharedBuffer
from evaluator.proxy.terms import Account, Terms


class Refused(Failure):
    """A request that cannot be met, but breaks no rule."""


@dataclass
class Session:
    """The games of one connection."""

    games: Games
    board: SharedBuffer
    descriptor: int
    stepped: bool = False
    turns: int = 0


class Referee:
    def __init__(self, terms: Terms, secret: int, played: GameSettings | None = None) -> None:
        """The agent sees neither `secret`, which the levels follow from, nor a private `played`."""
        self.terms, self._played = terms, played or terms.game
        self.violation: str | None = None
        seed, cpus = np.random.SeedSequence(secret), len(os.sched_getaffinity(0))
        self._source = LocalSource(seed, terms.steps or math.inf, cpus)
        self._engine_sha256 = library.library_hash()
        self._returns: deque[float] = deque(maxlen=terms.episodes or 100)
        self._episodes = self._envs_open = 0
        self._owed: NDArray[np.int64] | None = None  # In rollout, each slot's episodes to come.
        self._abandoned: list[Session] = []
        self._ignored: set[str] = set()
        self._ended_by: Any = None
        self._ended_at = math.inf
        self._zero = time.monotonic()

    @property
    def seconds(self) -> float:
        return min(time.monotonic() - self._zero, self._ended_at)

    def excuse(self, seconds: float) -> None:
        """In rollout, the server's own time is not charged to the agent."""
        if self.terms.episodes and not self._ended_by:
            self._zero += seconds

    def budget(self) -> Budget:
        """Once a limit is met, the seconds are those left until SIGTERM."""
        self._check_clock()
        if not self._ended_by:
            return Budget(self._source.budget().steps, self.terms.seconds - self.seconds)
        since = time.monotonic() - self._zero - self._ended_at
        return Budget(0, max(0.0, self.terms.grace_seconds / 2 - since))

    def account(self) -> Account:
        self._check_clock()
        return Account(
            steps=self._source.steps,
            seconds=self.seconds,
            episodes=self._episodes,
            returns=tuple(self._returns),
            ended_by=self._ended_by,
            violation=self.violation,
            ignored=tuple(sorted(self._ignored)),
            engine_sha256=self._engine_sha256,
        )

    def break_rule(self, why: str) -> None:
        if self._ended_by != "episodes":  # The score was settled by then.
            self.violation = self.violation or why

    def open(self, count: int, slots: int | None, wishes: dict[str, Any]) -> Session:
        """`count` games. A rollout's first request declares its `slots`, for good."""
        fixed = self.terms.game.model_dump()
        self._ignored |= {key for key, value in fixed.items() if wishes.get(key, value) != value}
        if self.terms.episodes and (table := self._seat_in_rollout(count, slots or count)):
            return table
        if self._envs_open + count > self.terms.max_envs:
            raise Refused(f"at most {self.terms.max_envs:,} envs may be open at once.")
        self._envs_open += count
        descriptor = SharedBuffer.allocate(count)
        board = SharedBuffer(descriptor, count)
        table = Session(self._source.open_onto(self._played, board.frames), board, descriptor)
        self._show_live(table)
        return table

    def step(self, table: Session, actions: NDArray[np.int32]) -> None:
        self._check_clock()
        if self.violation:
            raise RuleBroken(self.violation)
        if self._ended_by in ("steps", "time"):
            raise BudgetSpent
        try:
            _, rewards, ends = table.games.step(actions)
        except BudgetSpent:
            self._end("steps")
            raise
        board, table.stepped = table.board, True
        board.rewards[:], board.ends[:] = rewards, ends
        if episodes := self._source.take_episodes():
            for episode in episodes:
                self._count(episode.slot, episode.raw_return)
            self._show_live(table)
        table.turns += 1
        board.turn[0] = table.turns % 256

    def reset(self, table: Session) -> None:
        """Never restarts a game. Before a connection's first step it is harmless."""
        if table.stepped:
            table.games.reset()

    def leave(self, table: Session) -> bool:
        """Whether the table is gone. In rollout it waits, as it was, for the agent's return."""
        if self.terms.episodes:
            table.stepped = False
            self._abandoned.append(table)
            return False
        self._envs_open -= table.games.count
        self._source.release(table.games)
        return True

    def _seat_in_rollout(self, count: int, slots: int) -> Session | None:
        """An abandoned table to go on with, or None if there are slots left for a new one."""
        if self._owed is None:
            if not count <= slots <= self.terms.max_envs:
                raise Refused(f"a rollout has from {count:,} to {self.terms.max_envs:,} envs.")
            self._owed = episodes_per_slot(self.terms.episodes or 0, slots)
        if self._source.slots + count <= len(self._owed):
            return None
        for i, table in enumerate(self._abandoned):
            if table.games.count == count:
                return self._abandoned.pop(i)
        raise Refused(
            f"this rollout declared {len(self._owed)} envs, and has opened {self._source.slots}. "
            "It gets no others: declare them all when opening the first, with `slots`."
        )

    def _count(self, slot: int, raw_return: float) -> None:
        if self._owed is not None:
            if not self._owed[slot]:
                return
            self._owed[slot] -= 1
        self._episodes += 1
        self._returns.append(raw_return)
        if self._episodes == self.terms.episodes:
            self._end("episodes")

    def _show_live(self, table: Session) -> None:
        slots = slice(table.games.first_slot, table.games.first_slot + table.games.count)
        table.board.live[:] = True if self._owed is None else self._owed[slots] > 0

    def _check_clock(self) -> None:
        if not self._ended_by and time.monotonic() - self._zero >= self.terms.seconds:
            self._end("time")

    def _end(self, reason: str) -> None:
        self._ended_by, self._ended_at = reason, min(self.seconds, self.terms.seconds)
