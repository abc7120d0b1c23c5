"""Add the difference between consecutive frames to the observation, so that motion is visible."""

import numpy as np
from gymnasium.spaces import Box

from procgen_kit.learning.threads import by_rows_in_parallel
from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import (
    Actions,
    BatchedEnv,
    BatchedWrapper,
    Observations,
    Transition,
    image_space,
)


class FrameDifference(BatchedWrapper):
    """Outputs the frame's channels (if `keep_frame`), then (frame - previous + 256) // 2.

    The difference fits in `uint8`. It is 128 for no change, and at the start of an episode.
    """

    TRANSIENT = ("previous",)  # It belongs to the current episodes, so checkpoints leave it out.

    def __init__(self, env: BatchedEnv, keep_frame: bool = True) -> None:
        super().__init__(env)
        height, width, channels = image_space(env, np.uint8).shape
        self.shape = (height, width, 2 * channels if keep_frame else channels)
        self.observation_space = Box(0, 255, self.shape, np.uint8)
        self.keep_frame = keep_frame

    def reset(self) -> Observations:
        frames = self.env.reset()
        self.previous = frames.copy()
        return self.compared(frames)

    def step(self, actions: Actions) -> Transition:
        frames, rewards, ends = self.env.step(actions)
        self.previous[ends] = frames[ends]
        return self.compared(frames), rewards, ends

    def compared(self, frames: Observations) -> Observations:
        result = np.empty((self.num_envs, *self.shape), np.uint8)

        def compare(rows: slice) -> None:
            now = frames[rows]
            # The mean of the frame and 255 - previous, rounded up, without leaving uint8.
            inverted = np.invert(self.previous[rows], out=self.previous[rows])
            change = now | inverted
            inverted ^= now
            change -= np.floor_divide(inverted, 2, out=inverted)
            self.previous[rows] = now
            parts = [now, change] if self.keep_frame else [change]
            channels = [each[..., c] for each in parts for c in range(each.shape[-1])]
            np.stack(channels, axis=-1, out=result[rows])

        by_rows_in_parallel(compare, self.num_envs)
        return result


register_wrapper("frame_difference", FrameDifference)
