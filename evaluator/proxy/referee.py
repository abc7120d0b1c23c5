"""Enforce the rules on each request to the env server. Nothing here trusts the agent."""

import math
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluator.documents.errors import Failure
from evaluator.games import library
from evaluator.games.engine import LocalSource
from evaluator.games.interface import Budget, BudgetSpent, RuleBroken
from evaluator.games.settings import GameSettings
from evaluator.proxy.clock import running_seconds
from evaluator.proxy.curve import CurveRecorder, LatestReturns, balanced_return
from evaluator.proxy.ledger import Ledger
from evaluator.proxy.protocol import MAX_ENVS_PER_CONNECTION, PhaseReport, SharedBuffer, Terms
from evaluator.proxy.rollout import RolloutEnvs, RolloutEpisodes
from evaluator.proxy.videos import RolloutVideos


class Refused(Failure):
    """A request that cannot be met, but breaks no rule."""


class TrainingEnvs:
    """The envs that one client connection steps together in training."""

    def __init__(
        self,
        source: LocalSource,
        settings: GameSettings,
        buffer: SharedBuffer,
        on_episode: Callable[[float], None],
    ) -> None:
        self._source, self._buffer, self._on_episode = source, buffer, on_episode
        self._games = source.open_onto(settings, buffer.frames)
        self.latest_returns = LatestReturns(self._games.count)
        buffer.live[:] = True

    def step(self, actions: NDArray[np.int32]) -> None:
        _, self._buffer.rewards[:], self._buffer.ends[:] = self._games.step(actions)
        self.latest_returns.steps += 1
        for episode in self._source.take_episodes():
            self.latest_returns.add(episode.slot, episode.raw_return)
            self._on_episode(episode.raw_return)

    def reset(self) -> None:
        self._games.reset()

    def close(self) -> None:
        self._source.release(self._games)


@dataclass
class Session:
    """What one client connection has opened."""

    envs: TrainingEnvs | RolloutEnvs
    count: int
    buffer: SharedBuffer
    descriptor: int
    steps: int = 0


class Referee:
    def __init__(
        self,
        terms: Terms,
        secret: int,
        played: GameSettings,
        ledger: Ledger | None,
        videos: RolloutVideos,
    ) -> None:
        """`secret` seeds the levels, and `played` replaces `terms.game`. The agent sees neither."""
        self.terms = terms
        self._game_settings, self._ledger = played, ledger
        before = ledger.spent_before if ledger else PhaseReport()
        self.violation = before.violation
        seed, cpus = np.random.SeedSequence(secret), len(os.sched_getaffinity(0))
        self._source = LocalSource(seed, terms.steps or math.inf, cpus)
        self._source.add_counts(before.steps, [])
        self._rollout = None
        if terms.episodes:
            self._rollout = RolloutEpisodes(
                secret, played, terms.episodes, self._record_episode, videos
            )
        self._engine_sha256 = library.library_hash()
        self._returns: deque[float] = deque(before.returns, maxlen=terms.episodes or 100)
        self._curve = CurveRecorder(before.return_bins)
        self._latest_returns: set[LatestReturns] = set()
        self._episodes, self._envs_open = before.episodes, 0
        self._ignored = set(before.ignored)
        self._ended_by: Any = before.ended_by
        self._ended_at = before.seconds if before.ended_by else math.inf
        self._clock_start = running_seconds() - before.seconds

    @property
    def seconds(self) -> float:
        return min(self._elapsed(), self._ended_at)

    def budget(self) -> Budget:
        """Return the remaining budget. After a limit is hit, `seconds` counts down to SIGTERM."""
        self._check_clock()
        if not self._ended_by:
            return Budget(self._source.budget().steps, self.terms.seconds - self.seconds)
        grace_used = self._elapsed() - self._ended_at
        return Budget(0, max(0.0, self.terms.grace_seconds / 2 - grace_used))

    def report(self, final: bool = False) -> PhaseReport:
        """Only a `final` report lists a rollout's episodes, which would cost the agent time."""
        self._check_clock()
        return PhaseReport(
            steps=(self._rollout or self._source).steps,
            seconds=self.seconds,
            episodes=self._episodes,
            returns=tuple(self._returns) if final or not self._rollout else (),
            outcomes=tuple(self._rollout.outcomes) if final and self._rollout else (),
            ended_by=self._ended_by,
            violation=self.violation,
            ignored=tuple(sorted(self._ignored)),
            engine_sha256=self._engine_sha256,
            return_bins=self._curve.bins(),
            mistakes=tuple(self._rollout.mistakes()) if self._rollout else (),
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
        """Open `count` envs. In rollout, `slots` is the total number that the agent will open."""
        fixed = self.terms.game.model_dump()
        self._ignored |= {key for key, value in fixed.items() if requested.get(key, value) != value}
        if self._envs_open + count > self.terms.max_envs:
            raise Refused(f"at most {self.terms.max_envs:,} envs may be open at once.")
        if count > MAX_ENVS_PER_CONNECTION:
            limit = f"{MAX_ENVS_PER_CONNECTION:,}"
            raise Refused(f"a vector env holds at most {limit} envs. Open several smaller ones.")
        if self._rollout and slots and not self._rollout.declared_slots:
            if not count <= slots <= self.terms.max_envs:
                raise Refused(f"`slots` must be from {count:,} to {self.terms.max_envs:,}.")
            self._rollout.declared_slots = slots
        descriptor = SharedBuffer.allocate(count)
        buffer = SharedBuffer(descriptor, count)
        self._envs_open += count
        if self._rollout:
            return Session(RolloutEnvs(self._rollout, buffer), count, buffer, descriptor)
        envs = TrainingEnvs(self._source, self._game_settings, buffer, self._record_episode)
        self._latest_returns.add(envs.latest_returns)
        return Session(envs, count, buffer, descriptor)

    def step(self, session: Session, actions: NDArray[np.int32]) -> None:
        self._check_clock()
        if self.violation:
            raise RuleBroken(self.violation)
        if self._ended_by in ("steps", "time"):
            raise BudgetSpent
        self.charge_ahead(session.count)
        try:
            session.envs.step(actions)
        except BudgetSpent:
            self._end("steps")
            raise
        if self._rollout and self._rollout.over and not self._ended_by:
            self._end("episodes")
        session.steps += 1
        session.buffer.step_counter[0] = session.steps % 256

    def reset(self, session: Session) -> None:
        """Raise if a reset is illegal. Before the first step it is allowed, but does nothing."""
        if session.steps:
            session.envs.reset()

    def close(self, session: Session) -> None:
        self._envs_open -= session.count
        if isinstance(session.envs, TrainingEnvs):
            self._latest_returns.remove(session.envs.latest_returns)
        session.envs.close()
        os.close(session.descriptor)

    def _record_episode(self, raw_return: float) -> None:
        self._episodes += 1
        self._returns.append(raw_return)
        if not self._rollout and (mean := balanced_return(self._latest_returns)) is not None:
            self._curve.add(self._source.steps, mean)

    def _elapsed(self) -> float:
        engine_seconds = self._rollout.engine_seconds if self._rollout else 0.0
        return running_seconds() - self._clock_start - engine_seconds

    def _check_clock(self) -> None:
        if not self._ended_by and self._elapsed() >= self.terms.seconds:
            self._end("time")

    def _end(self, reason: str) -> None:
        self._ended_by, self._ended_at = reason, min(self.seconds, self.terms.seconds)
