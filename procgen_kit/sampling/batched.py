"""Envs that step N games in one call: the fast path."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from evaluator.games.interface import FRAME_SHAPE, NUM_ACTIONS
from procgen_kit.sampling.opening import open_games

Observations = Any
"""An array with one row an env, or a dict of them."""
Transition = tuple[Observations, NDArray[np.float32], NDArray[np.bool_]]


class BatchedEnv(ABC):
    """N envs. The spaces are those of one env."""

    num_envs: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.spaces.Discrete[np.int64]

    @abstractmethod
    def reset(self) -> Observations:
        """The first observations. Called once: after that each env restarts by itself."""

    @abstractmethod
    def step(self, actions: NDArray[np.int64]) -> Transition:
        """Observations, rewards and ends. Where an episode ended, the observation is the next's."""


class BatchedProcgen(BatchedEnv):
    """The games themselves: [N, 64, 64, 3] `uint8` frames, and raw rewards.

    Each call gives new arrays, which a wrapper may keep or change.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._games = open_games(config)
        self.num_envs = self._games.count
        self.observation_space = gymnasium.spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(NUM_ACTIONS)

    def reset(self) -> Observations:
        return self._games.reset().copy()

    def step(self, actions: NDArray[np.int64]) -> Transition:
        frames, rewards, ends = self._games.step(actions)
        return frames.copy(), rewards, ends


class BatchedWrapper(BatchedEnv):
    """Passes everything through. Override what should change, and the spaces if they do."""

    def __init__(self, env: BatchedEnv) -> None:
        self.env = env
        self.num_envs = env.num_envs
        self.observation_space = env.observation_space
        self.action_space = env.action_space

    def reset(self) -> Observations:
        return self.env.reset()

    def step(self, actions: NDArray[np.int64]) -> Transition:
        return self.env.step(actions)
