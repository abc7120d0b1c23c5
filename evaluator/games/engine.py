"""Games that run in this process."""

import math

import numpy as np
from numpy.typing import NDArray

from evaluator.games import library
from evaluator.games.interface import Games, GameSource, Step
from evaluator.games.settings import GameSettings


class LocalSource(GameSource):
    """Each engine that it opens gets an independent stream of levels from `seed`.

    With no `threads` the games step inside `send`; with some, between `send` and `receive`.
    """

    def __init__(
        self, seed: np.random.SeedSequence, step_limit: float = math.inf, threads: int = 0
    ) -> None:
        super().__init__(step_limit)
        self._seeds = np.random.default_rng(seed)
        self._threads = threads

    def _open(self, settings: GameSettings, count: int) -> Games:
        threads = self._threads if count > 1 else 0
        return Engine(self, settings, count, int(self._seeds.integers(2**31)), threads)


class Engine(Games):
    def __init__(
        self, source: GameSource, settings: GameSettings, count: int, seed: int, threads: int
    ) -> None:
        super().__init__(source, settings, count)
        options = {key: getattr(settings, key) for key in GameSettings.model_fields}
        if settings.distribution_mode == "exploration":  # That mode is one fixed level.
            del options["num_levels"], options["start_level"]
        self._engine = library.load().ProcgenGym3Env(
            count, rand_seed=seed, num_threads=threads, **options
        )
        self._engine._reuse_arrays = True  # Procgen does not pass this option on to gym3.
        # cffi looks a function up under a lock. If the garbage collector closed an old engine while
        # a new one held that lock, the process would hang; so the look-up is done now.
        self._engine._c_lib.libenv_close  # noqa: B018
        self.frames = self._receive().frames

    def _send(self, actions: NDArray[np.int32]) -> None:
        self._engine.act(actions)

    def _receive(self) -> Step:
        rewards, observation, ends = self._engine.observe()
        return Step(observation["rgb"], rewards.copy(), ends.copy())

    def close(self) -> None:
        self._engine.close()
