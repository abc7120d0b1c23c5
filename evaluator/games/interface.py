"""The one interface to games. Steps and raw returns are counted here, beneath all wrappers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evaluator.documents.errors import Failure
from evaluator.games.settings import GameSettings

FRAME_SHAPE = (64, 64, 3)
NUM_ACTIONS = 15


class RuleBroken(Failure):
    """The agent asked for something that the rules forbid."""


class BudgetSpent(Exception):
    """The step would pass the limit, and was not taken."""


class StepResult(NamedTuple):
    frames: NDArray[np.uint8]
    """[N, 64, 64, 3]. Lent: read it before the next `send`, which overwrites it."""
    rewards: NDArray[np.float32]
    ends: NDArray[np.bool_]
    """Where this is true, the frame is already the first of the next episode."""


@dataclass(frozen=True)
class Episode:
    slot: int
    """Which of the source's games played it, counting in the order they were opened."""
    raw_return: float
    steps: int


class Budget(NamedTuple):
    steps: float = math.inf
    seconds: float = math.inf


def episodes_per_slot(episodes: int, slots: int) -> NDArray[np.int64]:
    """How many of `episodes` each slot plays.

    They are fixed beforehand: taking the first to finish would favour short episodes, which in
    most games are the bad ones.
    """
    return episodes // slots + (np.arange(slots) < episodes % slots)


class GameSource(ABC):
    """Opens games, and keeps one account for all of them."""

    def __init__(self, step_limit: float = math.inf) -> None:
        self.steps = 0
        self.slots = 0
        self.on_step: Callable[[Games, StepResult], None] | None = None
        """Told of each step, with the frames that were acted on in place of those that follow."""
        self._step_limit = step_limit
        self._episodes: list[Episode] = []
        self._opened: list[Games] = []

    @abstractmethod
    def _open(self, settings: GameSettings, count: int) -> "Games": ...

    def open(self, settings: GameSettings, count: int) -> "Games":
        return self._adopt(self._open(settings, count))

    def _adopt(self, games: "Games") -> "Games":
        self._opened.append(games)
        self.slots += games.count
        return games

    def budget(self) -> Budget:
        """What is left."""
        return Budget(steps=self._step_limit - self.steps)

    def take_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call."""
        episodes, self._episodes = self._episodes, []
        return episodes

    def count_in(self, steps: int, episodes: list[Episode]) -> None:
        """Add what was played from another source to this one's account."""
        self.steps += steps
        self._episodes += episodes

    def release(self, games: "Games") -> None:
        self._opened.remove(games)
        games.close()

    def close(self) -> None:
        while self._opened:
            self._opened.pop().close()


class Games(ABC):
    """N games that step together. Work done between `send` and `receive` can overlap the step."""

    frames: NDArray[np.uint8]
    """The current frames, lent as in `StepResult`."""

    def __init__(self, source: GameSource, settings: GameSettings, count: int) -> None:
        self.settings, self.count, self.first_slot = settings, count, source.slots
        self._source, self._clock = source, 0
        self._began, self._returns = [0] * count, [0.0] * count
        self._acted_on: NDArray[np.uint8] | None = None

    @abstractmethod
    def _send(self, actions: NDArray[np.integer]) -> None: ...

    @abstractmethod
    def _receive(self) -> StepResult: ...

    @abstractmethod
    def close(self) -> None: ...

    def send(self, actions: ArrayLike) -> None:
        actions = np.asarray(actions)
        if actions.shape != (self.count,) or actions.dtype.kind not in "iu":
            raise ValueError(
                f"actions should be {self.count} whole numbers, "
                f"not {actions.dtype} of shape {actions.shape}."
            )
        if self._source.steps + self.count > self._source._step_limit:
            raise BudgetSpent
        self._acted_on = self.frames.copy() if self._source.on_step else None
        self._send(actions)
        self._source.steps += self.count

    def receive(self) -> StepResult:
        try:
            step = self._receive()
        except BudgetSpent:  # A server's refusal comes with its reply.
            self._source.steps -= self.count
            raise
        self.frames = step.frames
        self._clock += 1
        # Rewards and ends are rare, and the engine has just emptied the caches: visiting the few
        # that there are costs less than waking NumPy's arithmetic.
        for i in step.rewards.nonzero()[0].tolist():
            self._returns[i] += step.rewards.item(i)
        for i in step.ends.nonzero()[0].tolist():
            episode = Episode(self.first_slot + i, self._returns[i], self._clock - self._began[i])
            self._source._episodes.append(episode)
            self._returns[i], self._began[i] = 0.0, self._clock
        if self._source.on_step and self._acted_on is not None:
            self._source.on_step(self, step._replace(frames=self._acted_on))
        return step

    def step(self, actions: ArrayLike) -> StepResult:
        self.send(actions)
        return self.receive()

    def reset(self) -> NDArray[np.uint8]:
        """The frames already there: a game restarts by itself, and may not be restarted early."""
        if min(self._began) < self._clock:
            raise RuleBroken(
                "reset() was called in mid-episode, which the rules forbid. "
                "Call it only before the first step or after an episode's end."
            )
        return self.frames
