"""Open envs from the engine in this process or, under the judge (docs/judge.md), remotely."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError, suggestion
from evaluator.documents.settings import fold_case
from evaluator.games import library
from evaluator.games.engine import LevelChooser, LocalSource
from evaluator.games.interface import (
    FRAME_SHAPE,
    Games,
    GameSource,
    PlayedStep,
    RuleBroken,
    StepResult,
)
from evaluator.games.settings import GameSettings
from evaluator.proxy.remote import RemoteSource
from procgen_kit.experiment.settings import EnvConfig, misspelt_game_key
from procgen_kit.notes import note


class _CreatorCall(NamedTuple):
    source: GameSource
    envs: int
    keys: Collection[str]
    """The keys of the `env_config` that the creator was given. Some may be its own options."""


_CREATOR_CALL: ContextVar[_CreatorCall | None] = ContextVar("creator_call", default=None)
_IN_AGENT_STEP = ContextVar("in_agent_step", default=False)


def game_source(
    seed: np.random.SeedSequence,
    step_limit: float,
    envs: int,
    threads: int,
    choose_level: LevelChooser | None = None,
    overlaps: bool = False,
) -> GameSource:
    """Return a local or remote source, from which the caller will open `envs` envs in total.

    If it `overlaps` them with acting, envs must step in the background, on the engine's threads.
    """
    if library.under_judge():
        return RemoteSource(step_limit, slots=envs)
    import torch

    from procgen_kit.learning.threads import in_parallel

    # The engine's own threads can also use the vCPUs that torch leaves idle, as on a GPU machine.
    shared = in_parallel if torch.get_num_threads() >= threads and not overlaps else None
    return LocalSource(seed, step_limit, threads, choose_level, in_parallel=shared)


def engine_sha256() -> str:
    if not library.under_judge():
        return library.library_hash()
    with closing(RemoteSource()) as source:
        return source.engine_sha256


@contextmanager
def use_source(source: GameSource, count: int, keys: Collection[str]) -> Iterator[None]:
    """Within this context, env creators open `count` envs from `source` (see `open_games`)."""
    token = _CREATOR_CALL.set(_CreatorCall(source, count, keys))
    try:
        yield
    finally:
        _CREATOR_CALL.reset(token)


def in_env_creator() -> bool:
    return _CREATOR_CALL.get() is not None


def agent_step(env: Any, actions: Any) -> Any:
    """Return `env.step(actions)`, during which only games that the run counts may be stepped."""
    token = _IN_AGENT_STEP.set(True)
    try:
        return env.step(actions)
    finally:
        _IN_AGENT_STEP.reset(token)


def open_games(config: Mapping[str, Any], count: int | None = None) -> Games:
    """Open `count` envs. The default is the count given to `use_source`, otherwise 1."""
    call = _CREATOR_CALL.get() or _CreatorCall(standalone_source(None), 1, EnvConfig.FILLED_IN)
    known = GameSettings.key_names()
    given = {key: value for key, value in config.items() if fold_case(key) in known}
    for key in config.keys() - given.keys() - set(call.keys):
        _report_unknown_option(str(key))
    settings = Document(given, "env_config").read_as(GameSettings)
    return call.source.open(settings, count or call.envs)


def standalone_source(seed: int | None) -> GameSource:
    """Return a source for envs that belong to no run, as in a notebook or a callback."""
    source = LocalSource(np.random.SeedSequence(seed))
    source.on_step = _refuse_uncounted_step
    return source


def _refuse_uncounted_step(games: Games, step: PlayedStep) -> None:
    if _IN_AGENT_STEP.get():
        raise RuleBroken(
            "this env was opened after the env creator returned, so its steps would not be "
            "counted. Open it in the creator, and keep it: it starts each new episode by itself."
        )


def _report_unknown_option(key: str) -> None:
    hint = suggestion(key, set(GameSettings.key_names()) - {"private_range"})
    if misspelt_game_key(key):
        raise InputError(f"the game has no option {key!r}. {hint}")
    message = f"the game has no option {key!r}, so it is ignored. {hint}"
    if call := _CREATOR_CALL.get():
        if not call.source.slots:  # Say so for the first env only.
            note(message)
    else:
        warnings.warn(message, stacklevel=4)


class BlankSource(GameSource):
    """A source of dummy envs with black frames, for inspecting spaces without running a game."""

    script: Callable[[int], StepResult] | None = None
    """If set, it gives the result of a step of so many envs."""

    def _open(self, settings: GameSettings, count: int) -> Games:
        return _BlankGames(self, settings, count)


class _BlankGames(Games):
    _source: BlankSource

    def __init__(self, source: BlankSource, settings: GameSettings, count: int) -> None:
        super().__init__(source, settings, count)
        self.frames = np.zeros((count, *FRAME_SHAPE), np.uint8)

    def _send(self, actions: NDArray[np.integer]) -> None:
        pass

    def _receive(self) -> StepResult:
        if self._source.script:
            return self._source.script(self.count)
        return StepResult(self.frames, np.zeros(self.count, np.float32), np.zeros(self.count, bool))

    def close(self) -> None:
        pass
