"""Where games come from: the engine in this process, or under the judge, its server."""

from contextlib import closing

import numpy as np

from evaluator.games import library
from evaluator.games.engine import LocalSource
from evaluator.games.interface import GameSource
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
