"""Show what has changed since the last step."""

import numpy as np
from gymnasium.spaces import Box

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import (
    Actions,
    BatchedEnv,
    BatchedWrapper,
    Observations,
    Transition,
    picture_space,
)


class FrameDifference(BatchedWrapper):
    """The frame's channels, and then (frame - previous + 256) // 2, which is still one byte.

    So 128 is no change, as on an episode's first step.
    """

    def __init__(self, env: BatchedEnv, keep_frame: bool = True) -> None:
        super().__init__(env)
        height, width, channels = picture_space(env, np.uint8).shape
        self.observation_space = Box(0, 255, (height, width, channels * (1 + keep_frame)), np.uint8)
        self.keep_frame = keep_frame

    def reset(self) -> Observations:
        frames = self.env.reset()
        self.previous = frames.astype(np.int16)
        return self.compared(frames)

    def step(self, actions: Actions) -> Transition:
        frames, rewards, ends = self.env.step(actions)
        self.previous[ends] = frames[ends]
        return self.compared(frames), rewards, ends

    def compared(self, frames: Observations) -> Observations:
        change = ((frames - self.previous + 256) >> 1).astype(np.uint8)
        self.previous[:] = frames
        shown = [frames, change] if self.keep_frame else [change]
        return np.stack([each[..., c] for each in shown for c in range(each.shape[-1])], axis=-1)


register_wrapper("frame_difference", FrameDifference)
