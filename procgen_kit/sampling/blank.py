"""Games that show only black, for learning an env's shapes without an engine or a step."""

import numpy as np
from numpy.typing import NDArray

from evaluator.games.interface import FRAME_SHAPE, Games, GameSource, Step
from evaluator.games.settings import GameSettings


class BlankSource(GameSource):
    def _open(self, settings: GameSettings, count: int) -> Games:
        return _BlankGames(self, settings, count)


class _BlankGames(Games):
    def __init__(self, source: GameSource, settings: GameSettings, count: int) -> None:
        super().__init__(source, settings, count)
        self.frames = np.zeros((count, *FRAME_SHAPE), np.uint8)

    def _send(self, actions: NDArray[np.integer]) -> None:
        pass

    def _receive(self) -> Step:
        return Step(self.frames, np.zeros(self.count, np.float32), np.zeros(self.count, bool))

    def close(self) -> None:
        pass
