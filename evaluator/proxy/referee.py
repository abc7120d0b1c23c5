"""Enforce the rules on each request to the env server. Nothing here trusts the agent."""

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
from evaluator.proxy.ledger import Ledger
from evaluator.proxy.protocol import PhaseReport, SharedBuffer, Terms


class Refused(Failure):
    """A request that cannot be met, but breaks no rule."""


@dataclass
class Session:
    """The envs that one client connection has opened."""

    games: Games
    buffer: SharedBuffer
    descriptor: int
    stepped: bool = False
    steps: int = 0


class Referee:
    def __init__(
        self,
        terms: Terms,
        secret: int,
        played: GameSettings | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        """`secret` seeds the levels, and `played` replaces `terms.game`. The agent sees neither."""
        self.terms = terms
        self._game_settings = played or terms.game
        self._ledger = ledger
        before = ledger.spent_before if ledger else PhaseReport()
        self.violation = before.violation
        seed, cpus = np.random.SeedSequence(secret), len(os.sched_getaffinity(0))
        self._source = LocalSource(seed, terms.steps or math.inf, cpus)
        self._source.add_counts(before.steps, [])
        self._engine_sha256 = library.library_hash()
        self._returns: deque[float] = deque(before.returns, maxlen=terms.episodes or 100)
        self._episodes, self._envs_open = before.episodes, 0
        self._episodes_left: NDArray[np.int64] | None = None  # Per slot, in rollout only.
        self._abandoned: list[Session] = []
        self._ignored = set(before.ignored)
        self._ended_by: Any = before.ended_by
        self._ended_at = before.seconds if before.ended_by else math.inf
        self._clock_start = time.monotonic() - before.seconds

    @property
    def seconds(self) -> float:
        return min(time.monotonic() - self._clock_start, self._ended_at)

    def refund_time(self, seconds: float) -> None:
        """Subtract the server's own time from the agent's clock. This applies only in rollout."""
        if self.terms.episodes and not self._ended_by:
            self._clock_start += seconds

    def budget(self) -> Budget:
        """Return the remaining budget. After a limit is hit, `seconds` counts down to SIGTERM."""
        self._check_clock()
        if not self._ended_by:
            return Budget(self._source.budget().steps, self.terms.seconds - self.seconds)
        grace_used = time.monotonic() - self._clock_start - self._ended_at
        return Budget(0, max(0.0, self.terms.grace_seconds / 2 - grace_used))

    def report(self) -> PhaseReport:
        self._check_clock()
        return PhaseReport(
            steps=self._source.steps,
            seconds=self.seconds,
            episodes=self._episodes,
            returns=tuple(self._returns),
            ended_by=self._ended_by,
            violation=self.violation,
            ignored=tuple(sorted(self._ignored)),
            engine_sha256=self._engine_sha256,
        )

    def charge_ahead(self, steps: int = 0) -> None:
        """Make sure that the ledger covers `steps` more steps, and the next moments of time."""
        if self._ledger and not self._ledger.covers(self._source.steps + steps, self.seconds):
            self._ledger.reserve(self.report(), steps)

    def record_violation(self, reason: str) -> None:
        if self.violation or self._ended_by == "episodes":  # The last episode fixes the score.
            return
        self.violation = reason
        if self._ledger:
            self._ledger.reserve(self.report())

    def open(self, count: int, slots: int | None, requested: dict[str, Any]) -> Session:
        """Open `count` envs. A rollout's first request fixes the total number of `slots`."""
        fixed = self.terms.game.model_dump()
        self._ignored |= {key for key, value in fixed.items() if requested.get(key, value) != value}
        if self.terms.episodes and (session := self._find_rollout_session(count, slots or count)):
            return session
        if self._envs_open + count > self.terms.max_envs:
            raise Refused(f"at most {self.terms.max_envs:,} envs may be open at once.")
        self._envs_open += count
        descriptor = SharedBuffer.allocate(count)
        buffer = SharedBuffer(descriptor, count)
        games = self._source.open_onto(self._game_settings, buffer.frames)
        session = Session(games, buffer, descriptor)
        self._update_live_mask(session)
        return session

    def step(self, session: Session, actions: NDArray[np.int32]) -> None:
        self._check_clock()
        if self.violation:
            raise RuleBroken(self.violation)
        if self._ended_by in ("steps", "time"):
            raise BudgetSpent
        self.charge_ahead(session.games.count)
        try:
            _, rewards, ends = session.games.step(actions)
        except BudgetSpent:
            self._end("steps")
            raise
        session.stepped = True
        session.buffer.rewards[:], session.buffer.ends[:] = rewards, ends
        if episodes := self._source.take_episodes():
            for episode in episodes:
                self._record_episode(episode.slot, episode.raw_return)
            self._update_live_mask(session)
        session.steps += 1
        session.buffer.step_counter[0] = session.steps % 256

    def reset(self, session: Session) -> None:
        """Raise if a reset is illegal. Before the first step it is allowed, but does nothing."""
        if session.stepped:
            session.games.reset()

    def disconnect(self, session: Session) -> bool:
        """Close the session and return True. In rollout, keep it for resuming and return False."""
        if self.terms.episodes:
            session.stepped = False
            self._abandoned.append(session)
            return False
        self._envs_open -= session.games.count
        self._source.release(session.games)
        return True

    def _find_rollout_session(self, count: int, slots: int) -> Session | None:
        """Return an abandoned session to resume, or None if there are slots for a new session."""
        if self._episodes_left is None:
            if not count <= slots <= self.terms.max_envs:
                raise Refused(f"`slots` must be from {count:,} to {self.terms.max_envs:,}.")
            self._episodes_left = episodes_per_slot(self.terms.episodes or 0, slots)
        if self._source.slots + count <= len(self._episodes_left):
            return None
        for i, session in enumerate(self._abandoned):
            if session.games.count == count:
                return self._abandoned.pop(i)
        raise Refused(
            f"this rollout declared {len(self._episodes_left)} envs and has opened "
            f"{self._source.slots}. To open more, pass the total as `slots` to the first env."
        )

    def _record_episode(self, slot: int, raw_return: float) -> None:
        if self._episodes_left is not None:
            if not self._episodes_left[slot]:
                return
            self._episodes_left[slot] -= 1
        self._episodes += 1
        self._returns.append(raw_return)
        if self._episodes == self.terms.episodes:
            self._end("episodes")

    def _update_live_mask(self, session: Session) -> None:
        slots = slice(session.games.first_slot, session.games.first_slot + session.games.count)
        left = self._episodes_left
        session.buffer.live[:] = True if left is None else left[slots] > 0

    def _check_clock(self) -> None:
        if not self._ended_by and time.monotonic() - self._clock_start >= self.terms.seconds:
            self._end("time")

    def _end(self, reason: str) -> None:
        self._ended_by, self._ended_at = reason, min(self.seconds, self.terms.seconds)
