"""Where the games come from when an env creator asks for them.

A creator is given only its `env_config`, which it may copy or rebuild as it likes. So the
source, which counts the steps, and the number of games travel beside the call, not in it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from evaluator.documents.document import Document
from evaluator.games.engine import LocalSource
from evaluator.games.interface import Games, GameSource
from evaluator.games.settings import GameSettings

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
