"""Convert RGB frames to greyscale: one channel instead of three."""

import numpy as np
from gymnasium.spaces import Box

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import (
    Actions,
    BatchedEnv,
    BatchedWrapper,
    Observations,
    Transition,
    image_space,
)

LUMA = np.array([77, 150, 29], np.uint16)  # The ITU-R BT.601 luma weights, multiplied by 256.


class GreyScale(BatchedWrapper):
    def __init__(self, env: BatchedEnv) -> None:
        super().__init__(env)
        height, width, channels = image_space(env, np.uint8).shape
        if channels % 3:
            raise ValueError(f"grey_scale needs RGB, not {channels} channels. List it first.")
        self.observation_space = Box(0, 255, (height, width, channels // 3), np.uint8)

    def reset(self) -> Observations:
        return grey(self.env.reset())

    def step(self, actions: Actions) -> Transition:
        frames, rewards, ends = self.env.step(actions)
        return grey(frames), rewards, ends


def grey(frames: Observations) -> Observations:
    red, green, blue = (frames[..., colour::3] * LUMA[colour] for colour in range(3))
    return ((red + green + blue + 128) >> 8).astype(np.uint8)


register_wrapper("grey_scale", GreyScale)
