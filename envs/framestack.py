"""The 2020 kit's `stacked_procgen_env`. Copying in your 2020 framestack.py replaces this file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from ray.tune.registry import register_env

from envs.frame_stack import FrameStack
from procgen_kit.experiment.options import Options, takes
from procgen_kit.sampling.batched import BatchedProcgen, Observations


@takes(Options)
class StackedProcgen(FrameStack):
    """Stacks the last four frames with shape (4, 64, 64, 3), as gym's `FrameStack` did."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(BatchedProcgen(config), frames=4)
        self.observation_space = Box(0, 255, (4, 64, 64, 3), np.uint8)

    def stacked(self) -> Observations:
        return np.stack(self.history, axis=1)


register_env("stacked_procgen_env", StackedProcgen)
