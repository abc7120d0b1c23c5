"""Base classes for vectorised envs and wrappers, which step N envs in one call (the fast path)."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import tree
from gymnasium.spaces import Box, Discrete, Space
from numpy.typing import NDArray

from evaluator.documents.errors import InputError
from evaluator.games.interface import FRAME_SHAPE, NUM_ACTIONS
from procgen_kit.plugins.source import is_from_library
from procgen_kit.sampling.env_seeds import next_seed, seed_generators
from procgen_kit.sampling.games import open_games

Observations = Any
"""An array with one row per env, or a dict of such arrays."""
Actions = NDArray[np.int64]
Rewards = NDArray[np.float32]
Ends = NDArray[np.bool_]
Transition = tuple[Observations, Rewards, Ends]


class BatchedEnv(ABC):
    """N envs that step together. The observation and action spaces describe a single env."""

    num_envs: int
    observation_space: Space[Any]
    action_space: Discrete[np.int64]
    idle_action: int | None = 4
    """The index of the no-op action. A wrapper that renumbers the actions must update it."""
    _np_random: np.random.Generator | None = None

    @property
    def np_random(self) -> np.random.Generator:
        """A generator of this env's or wrapper's own, which the run's seed determines."""
        if self._np_random is None:
            self._np_random = np.random.default_rng(next_seed())
        return self._np_random

    @np_random.setter
    def np_random(self, generator: np.random.Generator) -> None:
        self._np_random = generator

    def wrapped_envs(self) -> list[Any]:
        return _wrapped_env(self)

    @abstractmethod
    def reset(self) -> Observations:
        """Return the first observations. Called only once: afterwards envs reset automatically."""

    @abstractmethod
    def step(self, actions: Actions) -> Transition:
        """Return observations, rewards and done flags. A done env returns its reset observation."""


class BatchedProcgen(BatchedEnv):
    """The unwrapped Procgen envs: [N, 64, 64, 3] `uint8` frames, and raw rewards.

    Each call returns new arrays, which a wrapper may keep or modify.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._games = open_games(config)
        self.num_envs = self._games.count
        self.observation_space = Box(0, 255, FRAME_SHAPE, np.uint8)
        self.action_space = Discrete(NUM_ACTIONS)
        seed_generators(self)

    def reset(self) -> Observations:
        return self._games.reset().copy()

    def step(self, actions: Actions) -> Transition:
        frames, rewards, ends = self._games.step(actions)
        return frames.copy(), rewards, ends


class BatchedWrapper(BatchedEnv):
    """Forwards every call to `env`. Override `reset` or `step`, and update any changed space."""

    training_only: ClassVar[bool] = False
    """If true, rollouts skip this wrapper when it is listed in an experiment's `wrappers`."""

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
    """Changes the rewards used for training. Reported returns are still the game's raw returns."""

    training_only = True

    @abstractmethod
    def shape(self, observations: Observations, rewards: Rewards, ends: Ends) -> NDArray[Any]:
        """Return the shaped rewards, one per env, to use instead of `rewards`."""

    def step(self, actions: Actions) -> Transition:
        observations, rewards, ends = self.env.step(actions)
        shaped = np.asarray(self.shape(observations, rewards, ends), np.float32)
        if shaped.shape != ends.shape:
            raise InputError(f"{type(self).__name__}.shape() should return one reward per env.")
        return observations, shaped, ends


class ConcatenatedEnvs(BatchedEnv):
    """Presents several batched envs, which have the same spaces, as one."""

    def __init__(self, *envs: BatchedEnv) -> None:
        self.parts: list[tuple[slice, BatchedEnv]] = []
        self.num_envs = 0
        for env in envs:
            self.parts.append((slice(self.num_envs, self.num_envs + env.num_envs), env))
            self.num_envs += env.num_envs
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        self.idle_action = envs[0].idle_action

    def wrapped_envs(self) -> list[Any]:
        return [env for _, env in self.parts]

    def reset(self) -> Observations:
        return _concatenate([env.reset() for _, env in self.parts])

    def step(self, actions: Actions) -> Transition:
        return _concatenate([env.step(actions[slots]) for slots, env in self.parts])


def _concatenate(parts: list[Observations]) -> Observations:
    return tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)


def layers_of(env: Any) -> Iterator[Any]:
    """Yield `env` and every wrapper and env inside it, outermost first."""
    yield env
    for inner in env.wrapped_envs() if isinstance(env, BatchedEnv) else _wrapped_env(env):
        yield from layers_of(inner)


def own_layers(env: BatchedEnv) -> list[Any]:
    """Return the `layers_of` whose classes are a submission's, not the kit's or a library's."""
    return [layer for layer in layers_of(env) if not is_from_library(type(layer))]


def _wrapped_env(env: Any) -> list[Any]:
    inner = vars(env).get("env")
    return [] if inner is None else [inner]


def image_space(env: BatchedEnv, dtype: type | None = None) -> Box:
    """Return `env`'s observation space, checking that it is one [height, width, channels] image."""
    space = env.observation_space
    if isinstance(space, Box) and len(space.shape) == 3 and dtype in (None, space.dtype):
        return space
    kind = f"{dtype.__name__} " if dtype else ""
    raise InputError(
        f"this wrapper takes one {kind}[height, width, channels] image, not {space}. "
        "List it before the wrapper that produces that space."
    )
