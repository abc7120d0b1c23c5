"""Where games come from: the engine in this process, or under the judge, its server."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluator.documents.document import Document
from evaluator.games import library
from evaluator.games.engine import LocalSource
from evaluator.games.interface import FRAME_SHAPE, Games, GameSource, StepResult
from evaluator.games.settings import GameSettings
from evaluator.proxy.remote import RemoteSource


def game_source(
    seed: np.random.SeedSequence, step_limit: float, envs: int, threads: int
) -> GameSource:
    """A source from which `envs` games will be opened."""
    if library.under_judge():
        return RemoteSource(step_limit, slots=envs)
    return LocalSource(seed, step_limit, threads)


def engine_sha256() -> str:
    if not library.under_judge():
        return library.library_hash()
    with closing(RemoteSource()) as source:
        return source.engine_sha256


_OPENING: ContextVar[tuple[GameSource, int] | None] = ContextVar("opening", default=None)


@contextmanager
def opening_from(source: GameSource, count: int) -> Iterator[None]:
    token = _OPENING.set((source, count))
    try:
        yield
    finally:
        _OPENING.reset(token)


def open_games(config: Mapping[str, Any], count: int | None = None) -> Games:
    """`count` games, or as many as the kit wants. Outside the kit, as in a notebook, one."""
    source, wanted = _OPENING.get() or (LocalSource(np.random.SeedSequence()), 1)
    given = {key: value for key, value in config.items() if key in GameSettings.model_fields}
    return source.open(Document(given, "env_config").read_as(GameSettings), count or wanted)


class BlankSource(GameSource):
    def _open(self, settings: GameSettings, count: int) -> Games:
        return _BlankGames(self, settings, count)


class _BlankGames(Games):
    def __init__(self, source: GameSource, settings: GameSettings, count: int) -> None:
        super().__init__(source, settings, count)
        self.frames = np.zeros((count, *FRAME_SHAPE), np.uint8)

    def _send(self, actions: NDArray[np.integer]) -> None:
        pass

    def _receive(self) -> StepResult:
        return StepResult(self.frames, np.zeros(self.count, np.float32), np.zeros(self.count, bool))

    def close(self) -> None:
        pass
