"""The binding to OpenAI's C++ engine: its buffers, its saved states and its 512 × 512 frames."""

import functools
import os
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evaluator.documents.errors import Failure, InputError
from evaluator.games import library
from evaluator.games.interface import FRAME_SHAPE
from evaluator.games.settings import GameSettings

RENDERED_SIZE = 512
END_EPISODE = -1
"""The action that makes the engine abandon an episode and begin the next."""
_MAX_STATE_BYTES = 2**20


def blank_frames(count: int) -> NDArray[np.uint8]:
    return np.zeros((count, *FRAME_SHAPE), np.uint8)


class NativeEngine:
    """One env for each row of `frames`. The engine overwrites its arrays at each step."""

    def __init__(
        self,
        settings: GameSettings,
        frames: NDArray[np.uint8],
        seed: int = 0,
        threads: int = 0,
        can_render: bool = False,
    ) -> None:
        """With `threads`, the envs step in the background, between `act` and `wait`."""
        # Check the name here, because the C++ engine aborts the process on an unknown game.
        if settings.env_name not in library.load().env.ENV_NAMES:
            raise Failure(f"this engine has no game named {settings.env_name!r} in its ENV_NAMES.")
        self.settings, self.frames, self._threads = settings, frames, threads
        self._env = _with_frame_buffer(library.load().ProcgenGym3Env)(
            frames,
            rand_seed=seed,
            num_threads=threads,
            render_mode="rgb_array" if can_render else None,
            **_engine_options(settings),
        )
        # cffi holds a lock while it looks up a function. If the garbage collector closed an old
        # engine while that lock was held, the process would deadlock, so look up the function now.
        self._env._c_lib.libenv_close  # noqa: B018
        self.rewards: NDArray[np.float32] = self._env._rew
        self.ends: NDArray[np.bool_] = self._env._first
        self.level_seeds: NDArray[np.int32] = self._env._info["level_seed"]
        """The level that each env's frame shows."""
        self.levels_complete: NDArray[np.uint8] = self._env._info["prev_level_complete"]
        """Whether each env's last step completed a level."""
        self._actions = self._env._ac["action"]
        self.wait()

    def act(self, actions: ArrayLike) -> None:
        """Begin a step. This skips gym3's `act` and `observe`, which add 10 to 30 µs."""
        self._check_usable()
        self._actions[:] = actions
        self._env._c_lib.libenv_act(self._env._c_env)

    def wait(self) -> None:
        if self._threads:  # Without threads, `act` has already filled the arrays.
            self._observe()

    def render(self) -> NDArray[np.uint8]:
        """Draw each env as [512, 512, 3]. This needs `can_render`."""
        self._observe()
        return self._env._info["rgb"].copy()

    def get_state(self, index: int) -> bytes:
        self._check_has_states()
        buffer = bytearray(_MAX_STATE_BYTES)
        size = self._env.call_c_func(
            "get_state", index, self._env._ffi.from_buffer(buffer), len(buffer)
        )
        return bytes(buffer[:size])

    def set_state(self, index: int, state: bytes) -> None:
        """Restore a state of this game, and rewrite the env's row of every array.

        The engine aborts the process on any other bytes.
        """
        self._check_has_states()
        self._env.call_c_func("set_state", index, state, len(state))

    def set_level(self, index: int, level: int) -> None:
        """Begin an episode of `level` in one env, exactly as a new one-level engine would.

        The env then repeats that level, but not always exactly: dodgeball carries some of its
        state from one episode to the next.
        """
        self.set_state(index, _first_state_of_level(self.settings, level))

    def close(self) -> None:
        self._env.close()

    def _observe(self) -> None:
        self._check_usable()
        self._env._c_lib.libenv_observe(self._env._c_env)

    def _check_usable(self) -> None:
        if self._env.lost_threads:
            raise Failure("this env was opened before a fork. Open one in each process instead.")
        if self._env.closed:
            raise Failure("this env is closed. Make a new one.")

    def _check_has_states(self) -> None:
        self._check_usable()
        if self.settings.use_generated_assets:  # The engine would abort the process.
            raise InputError(
                "the engine cannot save a state or set a level with use_generated_assets. "
                "Turn that option off."
            )


def first_state(settings: GameSettings, seed: int = 0) -> bytes:
    """Return the state of a new env, whose sequence of levels is determined by `seed`."""
    with closing(NativeEngine(settings, blank_frames(1), seed)) as engine:
        return engine.get_state(0)


@functools.lru_cache(maxsize=4096)  # A state is 20 to 40 kB in easy mode.
def _first_state_of_level(settings: GameSettings, level: int) -> bytes:
    return first_state(settings.on_level(level))


def _engine_options(settings: GameSettings) -> dict[str, Any]:
    options = settings.model_dump(include=set(GameSettings.model_fields) - {"private_range"})
    if settings.distribution_mode == "exploration":  # Exploration mode has one fixed level.
        del options["num_levels"], options["start_level"]
    elif settings.start_level and not settings.num_levels:  # The engine would ignore the start.
        options["num_levels"] = len(settings.level_range)
    return options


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
