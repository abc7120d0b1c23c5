"""Procgen as a Gymnasium env and as a vector env, on the engine in this process."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from evaluator.documents.errors import InputError
from evaluator.games.interface import FRAME_SHAPE
from evaluator.games.native import (
    END_EPISODE,
    RENDERED_SIZE,
    NativeEngine,
    blank_frames,
    first_state,
)
from evaluator.proxy.client import Frames, set_spaces, vector_info
from evaluator.proxy.videos import FRAMES_PER_SECOND
from procgen_kit.gym import options as checks
from procgen_kit.gym.states import SavedState

Info = dict[str, Any]
METADATA = {"render_modes": ["rgb_array"], "render_fps": FRAMES_PER_SECOND}


class ProcgenVectorEnv(gymnasium.vector.VectorEnv[Frames, Any, Any]):
    """N envs that step in one call of the engine.

    The engine draws no frame of an episode's end, so the last frame before it is repeated.
    """

    metadata = METADATA
    _engine: NativeEngine | None = None  # Gymnasium's `__del__` reads it even if `__init__` failed.

    def __init__(
        self,
        num_envs: int,
        render_mode: str | None = None,
        autoreset_mode: AutoresetMode | str = "NextStep",
        num_threads: int = 0,
        **settings: Any,
    ) -> None:
        checks.check_num_envs(num_envs)
        checks.check_render_mode(render_mode)
        if not isinstance(num_threads, int) or num_threads < 0 or (num_threads and render_mode):
            raise InputError("num_threads should be a whole number, and 0 if render_mode is set.")
        self.settings = checks.game_settings(settings)
        self.num_envs, self.render_mode, self._threads = num_envs, render_mode, num_threads
        mode = checks.autoreset_mode_of(autoreset_mode)
        self.metadata = METADATA | {"autoreset_mode": mode}
        self._same_step = mode is AutoresetMode.SAME_STEP
        set_spaces(self)
        self._chosen_levels: list[int | None] = [None] * num_envs
        self._awaits_reset = np.zeros(num_envs, bool)
        self._frames = blank_frames(num_envs)  # As last returned.
        self._levels = np.zeros(num_envs, np.int64)
        self._images: Frames | None = None  # What `render` drew since the latest step.
        self._previous_images: Frames | None = None  # What it drew before that step.

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Frames, Info]:
        """Begin new episodes. An env with a `level_seed` repeats that level until it is reset."""
        checks.check_reset_options(options := options or {}, "level_seed", "reset_mask")
        levels = checks.requested_levels(options, self.num_envs, self.settings.distribution_mode)
        mask = np.asarray(options.get("reset_mask", np.ones(self.num_envs, bool)))
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise InputError(f"reset_mask should be an array of {self.num_envs} booleans.")
        seeds = checks.seeds_by_env(seed, self.num_envs)
        if seeds is None and seed is not None:
            super().reset(seed=int(seed))
        if mask.all():
            self._open(_engine_seed(self.np_random))
        for i in np.flatnonzero(mask).tolist():
            if levels:
                self.engine.set_level(i, levels[i])
            elif seeds or not mask.all():
                own = seeds[i] if seeds else None
                generator = self.np_random if own is None else np.random.default_rng(own)
                self.engine.set_state(i, first_state(self.settings, _engine_seed(generator)))
            self._chosen_levels[i] = levels[i] if levels else None
        self._awaits_reset[mask] = False
        self._images = None
        return self._observe(mask)

    def step(self, actions: Any) -> tuple[Frames, Any, Any, Any, Info]:
        engine, resetting = self.engine, self._awaits_reset
        engine.act(np.where(resetting, END_EPISODE, checks.checked_actions(actions, self.num_envs)))
        engine.wait()
        self._previous_images, self._images = self._images, None
        rewards, ends = np.where(resetting, 0, engine.rewards), engine.ends & ~resetting
        for i in np.flatnonzero(engine.ends).tolist():
            if (level := self._chosen_levels[i]) is not None and (self._same_step or resetting[i]):
                engine.set_level(i, level)
        final = self._final_info(ends) if self._same_step and ends.any() else {}
        if not self._same_step:
            self._awaits_reset = ends.copy()
        frames, info = self._observe(~self._awaits_reset)
        return frames, rewards, ends, np.zeros(self.num_envs, bool), info | final

    def render(self) -> tuple[Any, ...] | None:
        """Return each env's frame at 512 × 512. Only this call pays for drawing them."""
        if not self.render_mode:
            return None
        images = self.engine.render()
        if (ended := self._awaits_reset).any():  # The engine has already begun their next episodes.
            if self._previous_images is None:
                scale = RENDERED_SIZE // FRAME_SHAPE[0]
                images[ended] = self._frames[ended].repeat(scale, 1).repeat(scale, 2)
            else:
                images[ended] = self._previous_images[ended]
        self._images = images.copy()
        return tuple(images)

    def get_state(self) -> list[bytes]:
        """Return each env's state, from which `set_state` continues exactly as it would have."""
        states = (
            SavedState(self.engine.get_state(i), level, self._awaits_reset.item(i), self.np_random)
            for i, level in enumerate(self._chosen_levels)
        )
        return [each.encode(self.settings) for each in states]

    def set_state(self, states: Sequence[bytes]) -> tuple[Frames, Info]:
        """Restore one state for each env, and return what `reset` would."""
        if not isinstance(states, list | tuple) or len(states) != self.num_envs:
            raise InputError(f"set_state() takes a list of {self.num_envs} states.")
        decoded = [SavedState.decode(each, self.settings) for each in states]
        if not self._engine:
            self._open(seed=0)
        for i, state in enumerate(decoded):
            self.engine.set_state(i, state.engine_state)
            self._chosen_levels[i], self._awaits_reset[i] = state.chosen_level, state.awaits_reset
        self.np_random = decoded[0].generator
        self._images = self._previous_images = None
        return self._observe(np.ones(self.num_envs, bool))

    @property
    def engine(self) -> NativeEngine:
        if not self._engine:
            raise gymnasium.error.ResetNeeded("Call reset() first.")
        return self._engine

    def close_extras(self, **kwargs: Any) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None

    def __getstate__(self) -> tuple[dict[str, Any], list[bytes]]:
        """Support `copy.deepcopy` and `pickle`, which cannot copy the engine itself."""
        engine_states = [self.engine.get_state(i) for i in range(self.num_envs) if self._engine]
        return vars(self) | {"_engine": None}, engine_states

    def __setstate__(self, state: tuple[dict[str, Any], list[bytes]]) -> None:
        attributes, engine_states = state
        vars(self).update(attributes)
        if engine_states:
            self._open(seed=0)
        for i, engine_state in enumerate(engine_states):
            self.engine.set_state(i, engine_state)

    def _open(self, seed: int) -> None:
        self.close_extras()
        frames, can_render = blank_frames(self.num_envs), bool(self.render_mode)
        self._engine = NativeEngine(self.settings, frames, seed, self._threads, can_render)
        self.closed = False

    def _observe(self, changed: NDArray[np.bool_]) -> tuple[Frames, Info]:
        self._frames[changed] = self.engine.frames[changed]
        self._levels[changed] = self.engine.level_seeds[changed]
        everyone = np.ones(self.num_envs, bool)
        return self._frames.copy(), vector_info(everyone, level_seed=self._levels.copy())

    def _final_info(self, ends: NDArray[np.bool_]) -> Info:
        frames = np.full(self.num_envs, None)
        for i in np.flatnonzero(ends):
            frames[i] = self._frames[i].copy()
        final_info = vector_info(ends, level_seed=self._levels * ends)
        return vector_info(ends, final_obs=frames, final_info=final_info)


class ProcgenGymEnv(gymnasium.Env[Frames, int]):
    """One env. A level given to `reset` lasts until the next `reset`."""

    metadata = METADATA

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        self._batch = ProcgenVectorEnv(1, render_mode, AutoresetMode.NEXT_STEP, 0, **settings)
        self.render_mode = render_mode
        self.observation_space = self._batch.single_observation_space
        self.action_space = self._batch.single_action_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Frames, Info]:
        checks.check_reset_options(options or {}, "level_seed")
        super().reset(seed=seed)
        self._batch.np_random = self.np_random
        return _first_env(*self._batch.reset(options=options))

    def step(self, action: int) -> tuple[Frames, float, bool, bool, Info]:
        frames, rewards, ends, _, info = self._batch.step(np.reshape(action, -1))
        frame, info = _first_env(frames, info)
        return frame, rewards.item(), ends.item(), False, info

    def render(self) -> Any:
        images = self._batch.render()
        return images and images[0]

    def get_state(self) -> bytes:
        """Return a state, from which `set_state` continues the episode exactly."""
        return self._batch.get_state()[0]

    def set_state(self, state: bytes) -> tuple[Frames, Info]:
        """Restore a state, and return what `reset` would."""
        frames, info = self._batch.set_state([state])
        self.np_random = self._batch.np_random
        return _first_env(frames, info)

    def close(self) -> None:
        self._batch.close()


def _engine_seed(generator: np.random.Generator) -> int:
    return int(generator.integers(2**31))


def _first_env(frames: Frames, info: Info) -> tuple[Frames, Info]:
    return frames[0], {"level_seed": info["level_seed"].item(0)}
