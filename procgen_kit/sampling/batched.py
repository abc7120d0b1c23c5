"""Envs that step N games in one call: the fast path."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import gymnasium
import numpy as np
from numpy.typing import NDArray

from evaluator.documents.errors import InputError
from evaluator.games.interface import FRAME_SHAPE, NUM_ACTIONS
from procgen_kit.sampling.games import open_games

Observations = Any
"""An array with one row an env, or a dict of them."""
Actions = NDArray[np.int64]
Rewards = NDArray[np.float32]
Ends = NDArray[np.bool_]
Transition = tuple[Observations, Rewards, Ends]


class BatchedEnv(ABC):
    """N envs. The spaces are those of one env."""

    num_envs: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.spaces.Discrete[np.int64]
    idle_action: int | None = 4
    """The action that does nothing. A wrapper that renumbers the actions sets its own."""

    @abstractmethod
    def reset(self) -> Observations:
        """The first observations. Called once: after that each env restarts by itself."""

    @abstractmethod
    def step(self, actions: Actions) -> Transition:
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

    def step(self, actions: Actions) -> Transition:
        frames, rewards, ends = self._games.step(actions)
        return frames.copy(), rewards, ends


class BatchedWrapper(BatchedEnv):
    """Passes everything through. Override what should change, and the spaces if they do."""

    training_only: ClassVar[bool] = False
    """If true, rollout leaves the wrapper out of an experiment's `wrappers`."""

    def __init__(self, env: BatchedEnv) -> None:
        self.env = env
        self.num_envs = env.num_envs
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.idle_action = env.idle_action

    def reset(self) -> Observations:
        return self.env.reset()

    def step(self, actions: Actions) -> Transition:
        return self.env.step(actions)


class RewardShaping(BatchedWrapper):
    """Changes the rewards that training learns from. Reported returns stay raw."""

    training_only = True

    @abstractmethod
    def shape(self, observations: Observations, rewards: Rewards, ends: Ends) -> NDArray[Any]:
        """The N rewards in place of `rewards`."""

    def step(self, actions: Actions) -> Transition:
        observations, rewards, ends = self.env.step(actions)
        shaped = np.asarray(self.shape(observations, rewards, ends), np.float32)
        if shaped.shape != ends.shape:
            raise InputError(
                f"{type(self).__name__}.shape() should return one reward for each env."
            )
        return observations, shaped, ends


def picture_space(env: BatchedEnv, dtype: type | None = None) -> gymnasium.spaces.Box:
    """The space of an env whose observation is one [height, width, channels] picture."""
    space = env.observation_space
    if (
        isinstance(space, gymnasium.spaces.Box)
        and len(space.shape) == 3
        and dtype in (None, space.dtype)
    ):
        return space
    kind = f"{dtype.__name__} " if dtype else ""
    raise InputError(
        f"this wrapper takes one {kind}[height, width, channels] picture, not {space}. "
        "List it before the wrapper that makes that."
    )
