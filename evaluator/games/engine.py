"""Run Procgen games in this process, on OpenAI's C++ engine."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluator.games.interface import (
    NUM_ACTIONS,
    Episode,
    EpisodeOutcome,
    Games,
    GameSource,
    RuleBroken,
    StepResult,
)
from evaluator.games.native import NativeEngine, blank_frames
from evaluator.games.settings import GameSettings

LevelChooser = Callable[[int, Episode | None], int]
"""Maps an env's slot, and any episode that it has just ended, to its next level."""
InParallel = Callable[[Callable[[Any], object], Sequence[Any]], None]
"""Calls a function on each item, on several threads, and waits for them."""

_MIN_ENVS_PER_THREAD = 8  # With fewer envs, waking a thread costs more than the thread saves.


class LocalSource(GameSource):
    """Opens local engines, each with an independent level sequence derived from `seed`.

    With several `threads`, an engine of 16 or more envs steps in the background between `send` and
    `receive`. Otherwise the envs step inside `send`, as they do on the threads of `in_parallel`.
    """

    def __init__(
        self,
        seed: np.random.SeedSequence,
        step_limit: float = math.inf,
        threads: int = 1,
        choose_level: LevelChooser | None = None,
        can_render: bool = False,
        in_parallel: InParallel | None = None,
    ) -> None:
        super().__init__(step_limit)
        self.in_parallel = in_parallel
        self.choose_level, self.can_render = choose_level, can_render
        self._seeds = np.random.default_rng(seed)
        self._threads = threads

    def open_onto(self, settings: GameSettings, frames: NDArray[np.uint8]) -> Games:
        """Open one env per row of `frames`. The engine renders directly into that array."""
        return self._register(self._make_engine(settings, frames))

    def render(self) -> list[NDArray[np.uint8]]:
        """Draw every env at 512 × 512, in the order of their slots. This needs `can_render`."""
        engines = (each.native for each in self._opened if isinstance(each, Engine))
        return [image for x in engines if isinstance(x, NativeEngine) for image in x.render()]

    def _open(self, settings: GameSettings, count: int) -> Games:
        return self._make_engine(settings, blank_frames(count))

    def _make_engine(self, settings: GameSettings, frames: NDArray[np.uint8]) -> Games:
        threads = min(self._threads, len(frames) // _MIN_ENVS_PER_THREAD)
        seed = int(self._seeds.integers(2**31))
        return Engine(self, settings, frames, seed, threads if threads > 1 else 0)


def check_actions(actions: NDArray[np.integer]) -> list[int]:
    """Return the actions as a list, unless one is illegal: the engine treats -1 as a reset."""
    values = actions.tolist()
    if min(values) < 0 or max(values) >= NUM_ACTIONS:
        bad = next(value for value in values if value not in range(NUM_ACTIONS))
        raise RuleBroken(f"action {bad} is outside 0..{NUM_ACTIONS - 1}.")
    return values


class SingleEpisode:
    """One episode on a chosen level. An engine's level range is fixed, so each gets its own."""

    def __init__(self, settings: GameSettings, level: int, can_render: bool = False) -> None:
        self._native = NativeEngine(
            settings.on_level(level), blank_frames(1), can_render=can_render
        )
        self.frame: NDArray[np.uint8] = self._native.frames[0]
        """The current frame, or the first frame again once the episode has ended."""
        self.raw_return, self.steps = 0.0, 0
        self.outcome: EpisodeOutcome | None = None
        self._level_began_at = 0  # With `use_sequential_levels`, each level has its own time-out.

    def step(self, action: int) -> tuple[float, bool]:
        """Take an action that has been checked."""
        self._native.act(action)
        reward = self._native.rewards.item()
        self.raw_return += reward
        self.steps += 1
        complete, ended = bool(self._native.levels_complete.item()), self._native.ends.item()
        if ended:
            game = self._native.settings.env_name
            self.outcome = EpisodeOutcome.of(game, complete, self.steps - self._level_began_at)
        elif complete:
            self._level_began_at = self.steps
        return reward, ended

    def render(self) -> NDArray[np.uint8]:
        return self._native.render()[0]

    def close(self) -> None:
        self._native.close()


class SplitEngine:
    """Plays exactly what one `NativeEngine` would, as several that the caller's threads step."""

    def __init__(
        self,
        settings: GameSettings,
        frames: NDArray[np.uint8],
        seed: int,
        parts: int,
        in_parallel: InParallel,
    ) -> None:
        self._in_parallel = in_parallel
        self._parts: list[tuple[slice, NativeEngine]] = []
        self._envs: list[tuple[NativeEngine, int]] = []
        for rows in np.array_split(np.arange(len(frames)), parts):
            part = slice(rows[0], rows[-1] + 1)
            self._parts.append((part, engine := NativeEngine(settings, frames[part])))
            self._envs += [(engine, index) for index in range(len(rows))]
        with closing(NativeEngine(settings, blank_frames(len(frames)), seed)) as whole:
            for row, (engine, index) in enumerate(self._envs):
                engine.set_state(index, whole.get_state(row))
            self.rewards, self.ends = whole.rewards.copy(), whole.ends.copy()
            self.level_seeds = whole.level_seeds.copy()

    def act(self, actions: NDArray[np.integer]) -> None:
        self._in_parallel(lambda part: part[1].act(actions[part[0]]), self._parts)

    def wait(self) -> None:
        for rows, engine in self._parts:
            self.rewards[rows], self.ends[rows] = engine.rewards, engine.ends
            self.level_seeds[rows] = engine.level_seeds

    def set_level(self, row: int, level: int) -> None:
        engine, index = self._envs[row]
        engine.set_level(index, level)
        self.level_seeds[row] = level

    def close(self) -> None:
        for _, engine in self._parts:
            engine.close()


class Engine(Games):
    def __init__(
        self,
        source: LocalSource,
        settings: GameSettings,
        frames: NDArray[np.uint8],
        seed: int,
        threads: int,
    ) -> None:
        super().__init__(source, settings, len(frames))
        self.native: NativeEngine | SplitEngine
        if threads and source.in_parallel and not settings.use_generated_assets:
            self.native = SplitEngine(settings, frames, seed, threads, source.in_parallel)
        else:
            self.native = NativeEngine(settings, frames, seed, threads, source.can_render)
        self.frames, self.level_seeds = frames, self.native.level_seeds
        self._choose_level = source.choose_level
        self._episode_levels = [self._begin_episode(i, None) for i in range(self.count)]

    def _send(self, actions: NDArray[np.integer]) -> None:
        check_actions(actions)
        self.native.act(actions)

    def _receive(self) -> StepResult:
        self.native.wait()
        return StepResult(self.frames, self.native.rewards.copy(), self.native.ends.copy())

    def _begin_episode(self, index: int, ended: Episode | None) -> int | None:
        if self._choose_level:
            level = self._choose_level(self.first_slot + index, ended)
            self.native.set_level(index, level)
        return self.level_seeds.item(index)

    def close(self) -> None:
        self.native.close()
