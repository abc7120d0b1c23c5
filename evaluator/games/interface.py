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


class Step(NamedTuple):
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


class GameSource(ABC):
    """Opens games, and keeps one account for all of them."""

    def __init__(self, step_limit: float = math.inf) -> None:
        self.steps = 0
        self.slots = 0
        self.on_step: Callable[[Games, Step], None] | None = None
        self._step_limit = step_limit
        self._episodes: list[Episode] = []
        self._opened: list[Games] = []

    @abstractmethod
    def _open(self, settings: GameSettings, count: int) -> "Games": ...

    def open(self, settings: GameSettings, count: int) -> "Games":
        games = self._open(settings, count)
        self._opened.append(games)
        self.slots += count
        return games

    def budget(self) -> Budget:
        """What is left."""
        return Budget(steps=self._step_limit - self.steps)

    def take_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call."""
        episodes, self._episodes = self._episodes, []
        return episodes

    def close(self) -> None:
        while self._opened:
            self._opened.pop().close()


class Games(ABC):
    """N games that step together. Work done between `send` and `receive` can overlap the step."""

    frames: NDArray[np.uint8]
    """The current frames, lent as in `Step`."""

    def __init__(self, source: GameSource, settings: GameSettings, count: int) -> None:
        self.settings, self.count, self.first_slot = settings, count, source.slots
        self.episode_steps = np.zeros(count, np.int64)
        self._returns = np.zeros(count, np.float64)
        self._source = source

    @abstractmethod
    def _send(self, actions: NDArray[np.int32]) -> None: ...

    @abstractmethod
    def _receive(self) -> Step: ...

    @abstractmethod
    def close(self) -> None: ...

    def send(self, actions: ArrayLike) -> None:
        checked = self._checked(np.asarray(actions))
        if self._source.steps + self.count > self._source._step_limit:
            raise BudgetSpent
        self._send(checked)
        self._source.steps += self.count

    def receive(self) -> Step:
        step = self._receive()
        self.frames = step.frames
        self._returns += step.rewards
        self.episode_steps += 1
        for i in step.ends.nonzero()[0].tolist():
            episode = Episode(
                self.first_slot + i, self._returns.item(i), self.episode_steps.item(i)
            )
            self._source._episodes.append(episode)
            self._returns[i] = self.episode_steps[i] = 0
        if self._source.on_step:
            self._source.on_step(self, step)
        return step

    def step(self, actions: ArrayLike) -> Step:
        self.send(actions)
        return self.receive()

    def reset(self) -> NDArray[np.uint8]:
        """The frames already there: a game restarts by itself, and may not be restarted early."""
        if self.episode_steps.any():
            raise RuleBroken(
                "reset() was called in mid-episode, which the rules forbid. "
                "Call it only before the first step or after an episode's end."
            )
        return self.frames

    def _checked(self, actions: NDArray[np.generic]) -> NDArray[np.int32]:
        if actions.shape != (self.count,) or actions.dtype.kind not in "iu":
            raise RuleBroken(
                f"actions should be {self.count} whole numbers, "
                f"not {actions.dtype} of shape {actions.shape}."
            )
        values = actions.tolist()
        # The engine would take -1 as a free reset.
        if min(values) < 0 or max(values) >= NUM_ACTIONS:
            bad = next(value for value in values if value not in range(NUM_ACTIONS))
            raise RuleBroken(f"action {bad} is outside 0..{NUM_ACTIONS - 1}.")
        return actions.astype(np.int32)
