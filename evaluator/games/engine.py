"""Run Procgen games in this process, on OpenAI's C++ engine."""

import functools
import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluator.documents.errors import Failure
from evaluator.games import library
from evaluator.games.interface import (
    FRAME_SHAPE,
    NUM_ACTIONS,
    Games,
    GameSource,
    RuleBroken,
    StepResult,
)
from evaluator.games.settings import MAX_LEVELS, GameSettings

_MIN_ENVS_PER_THREAD = 8  # With fewer envs, waking a thread costs more than the thread saves.


class LocalSource(GameSource):
    """Opens local engines, each with an independent level sequence derived from `seed`.

    With several `threads`, an engine of 16 or more envs steps in the background between `send` and
    `receive`. Otherwise the envs step inside `send`.
    """

    def __init__(
        self, seed: np.random.SeedSequence, step_limit: float = math.inf, threads: int = 1
    ) -> None:
        super().__init__(step_limit)
        self._seeds = np.random.default_rng(seed)
        self._threads = threads

    def open_onto(self, settings: GameSettings, frames: NDArray[np.uint8]) -> Games:
        """Open one env per row of `frames`. The engine renders directly into that array."""
        return self._register(self._make_engine(settings, frames))

    def _open(self, settings: GameSettings, count: int) -> Games:
        return self._make_engine(settings, np.zeros((count, *FRAME_SHAPE), np.uint8))

    def _make_engine(self, settings: GameSettings, frames: NDArray[np.uint8]) -> Games:
        threads = min(self._threads, len(frames) // _MIN_ENVS_PER_THREAD)
        seed = int(self._seeds.integers(2**31))
        return Engine(self, settings, frames, seed, threads if threads > 1 else 0)


@functools.cache
def _with_frame_buffer(base: type) -> type:
    class WithFrameBuffer(base):
        def __init__(self, frames: NDArray[np.uint8], **options: Any) -> None:
            self._frames = frames
            self._threads_pid = os.getpid() if options["num_threads"] else None
            super().__init__(len(frames), **options)

        @property
        def lost_threads(self) -> bool:
            """Whether this is a forked child, in which any wait for the threads would hang."""
            return self._threads_pid is not None and self._threads_pid != os.getpid()

        def close(self) -> None:
            if not self.lost_threads:
                super().close()

        def _numpy_aligned(self, shape: tuple[int, ...], dtype: Any) -> Any:
            """Override gym3's buffer allocator, so that the caller's array receives the frames."""
            is_frames = shape == self._frames.shape
            return self._frames if is_frames else super()._numpy_aligned(shape, dtype)

        def _allocate_array(self, num: int, dtype: Any) -> Any:
            # gym3 passes cffi a memoryview, which crashes Python if garbage-collected in a cycle.
            array = self._numpy_aligned((num,), dtype)
            return array, self._ffi.from_buffer(array)

    return WithFrameBuffer


def _open_engine(settings: GameSettings, frames: NDArray[np.uint8], seed: int, threads: int) -> Any:
    options = settings.model_dump(include=set(GameSettings.model_fields) - {"private_range"})
    if settings.distribution_mode == "exploration":  # Exploration mode has one fixed level.
        del options["num_levels"], options["start_level"]
    elif settings.start_level and not settings.num_levels:  # The engine would ignore the start.
        options["num_levels"] = MAX_LEVELS - settings.start_level
    # Check the name here, because the C++ engine aborts the process on an unknown game.
    if settings.env_name not in library.load().env.ENV_NAMES:
        raise Failure(f"this engine has no game named {settings.env_name!r} in its ENV_NAMES.")
    engine_class = _with_frame_buffer(library.load().ProcgenGym3Env)
    engine = engine_class(frames, rand_seed=seed, num_threads=threads, **options)
    engine._reuse_arrays = True  # Procgen does not pass this option on to gym3.
    # cffi holds a lock while it looks up a function. If the garbage collector closed an old
    # engine while that lock was held, the process would deadlock, so look up the function now.
    engine._c_lib.libenv_close  # noqa: B018
    return engine


def check_actions(actions: NDArray[np.integer]) -> list[int]:
    """Return the actions as a list, unless one is illegal: the engine treats -1 as a reset."""
    values = actions.tolist()
    if min(values) < 0 or max(values) >= NUM_ACTIONS:
        bad = next(value for value in values if value not in range(NUM_ACTIONS))
        raise RuleBroken(f"action {bad} is outside 0..{NUM_ACTIONS - 1}.")
    return values


class SingleEpisode:
    """One episode on a chosen level. An engine's level range is fixed, so each gets its own."""

    def __init__(self, settings: GameSettings, level: int) -> None:
        frames = np.zeros((1, *FRAME_SHAPE), np.uint8)
        one_level = settings.model_copy(update={"start_level": level, "num_levels": 1})
        self._engine = _open_engine(one_level, frames, seed=0, threads=0)
        self._rewards, _, self._ends = self._engine.observe()
        self.frame: NDArray[np.uint8] = frames[0]
        """The current frame, or the first frame again once the episode has ended."""
        self.raw_return, self.steps = 0.0, 0

    def step(self, action: int) -> tuple[float, bool]:
        """Take a checked action. This skips gym3's `act` and `observe`, which add 10 to 30 µs."""
        engine = self._engine
        engine._ac["action"][0] = action
        engine._c_lib.libenv_act(engine._c_env)
        engine._c_lib.libenv_observe(engine._c_env)
        reward = self._rewards.item()
        self.raw_return += reward
        self.steps += 1
        return reward, self._ends.item()

    def close(self) -> None:
        self._engine.close()


class Engine(Games):
    def __init__(
        self,
        source: GameSource,
        settings: GameSettings,
        frames: NDArray[np.uint8],
        seed: int,
        threads: int,
    ) -> None:
        super().__init__(source, settings, len(frames))
        self._engine = _open_engine(settings, frames, seed, threads)
        self.frames = self._receive().frames

    def _send(self, actions: NDArray[np.integer]) -> None:
        check_actions(actions)
        self._check_not_forked()
        self._engine.act(actions)

    def _check_not_forked(self) -> None:
        if self._engine.lost_threads:
            raise Failure("this env was opened before a fork. Open one in each process instead.")

    def _receive(self) -> StepResult:
        self._check_not_forked()
        rewards, observation, ends = self._engine.observe()
        return StepResult(observation["rgb"], rewards.copy(), ends.copy())

    def close(self) -> None:
        self._engine.close()
