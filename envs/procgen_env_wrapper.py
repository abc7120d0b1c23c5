"""The default env, and the single-env class that wrappers written for the 2020 kit expect."""

from collections.abc import Mapping
from typing import Any

import gym
import numpy as np
from ray.tune.registry import register_env

from procgen_kit.experiment.options import Options, takes
from procgen_kit.sampling.batched import BatchedEnv, BatchedProcgen
from procgen_kit.sampling.single import Frame, ProcgenEnv


@takes(Options)  # Declares no extra env_config keys, so an unknown key is rejected as a typo.
def create(config: Mapping[str, Any]) -> BatchedEnv:
    return BatchedProcgen(config)


class ProcgenEnvWrapper(gym.Env):
    """A single env with the old `gym` API: `reset` returns a frame, and `step` four values."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.env = ProcgenEnv(config)
        self.observation_space = gym.spaces.Box(0, 255, self.env.observation_space.shape, np.uint8)
        self.action_space = gym.spaces.Discrete(15)
        self.env_name = config.get("env_name")
        self.np_random = self.env.np_random

    def reset(self, *, seed: int | None = None) -> Frame:
        return self.env.reset(seed=seed)[0]

    def step(self, action: int) -> tuple[Frame, float, bool, dict[str, Any]]:
        frame, reward, ended, _, info = self.env.step(action)
        return frame, reward, ended, info


register_env("procgen_env_wrapper", create)
