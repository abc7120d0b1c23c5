"""The Procgen engine as every peer uses it, on its fastest path: all envs step in one call."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from procgen import ProcgenGym3Env
from progress_log import log_steps

FRAMES = Box(0, 255, (64, 64, 3), np.uint8)
ACTIONS: Discrete[np.int64] = Discrete(15)


class Games:
    def __init__(self, recipe: SimpleNamespace) -> None:
        count, game = recipe.num_envs_per_env_runner, recipe.env_config
        self._engine = ProcgenGym3Env(
            count, game.env_name, distribution_mode=game.distribution_mode
        )
        self.frames = self._engine.observe()[1]["rgb"]
        self._started = False

    def step(self, actions: Any) -> tuple[Any, Any, Any]:
        if not self._started:
            self._started = True
            log_steps(0)
        self._engine.act(actions)
        rewards, observation, ends = self._engine.observe()
        self.frames = observation["rgb"]
        return self.frames, rewards, ends
