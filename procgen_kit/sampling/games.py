"""Open envs from the engine in this process or, under the judge (docs/judge.md), remotely."""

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

_ACTIVE_SOURCE: ContextVar[tuple[GameSource, int] | None] = ContextVar("source", default=None)


def game_source(
    seed: np.random.SeedSequence, step_limit: float, envs: int, threads: int
) -> GameSource:
    """Return a local or remote source, from which the caller will open `envs` envs in total."""
    if library.under_judge():
        return RemoteSource(step_limit, slots=envs)
    return LocalSource(seed, step_limit, threads)


def engine_sha256() -> str:
    if not library.under_judge():
        return library.library_hash()
    with closing(RemoteSource()) as source:
        return source.engine_sha256


@contextmanager
def use_source(source: GameSource, count: int) -> Iterator[None]:
    """Within this context, env creators open `count` envs from `source` (see `open_games`)."""
    token = _ACTIVE_SOURCE.set((source, count))
    try:
        yield
    finally:
        _ACTIVE_SOURCE.reset(token)


def open_games(config: Mapping[str, Any], count: int | None = None) -> Games:
    """Open `count` envs. The default is the count given to `use_source`, otherwise 1."""
    source, default_count = _ACTIVE_SOURCE.get() or (LocalSource(np.random.SeedSequence()), 1)
    given = {key: value for key, value in config.items() if key in GameSettings.model_fields}
    return source.open(Document(given, "env_config").read_as(GameSettings), count or default_count)


class BlankSource(GameSource):
    """A source of dummy envs with black frames, for inspecting spaces without running a game."""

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
