"""Stack the last few frames into one observation, so that a network can see motion."""

from collections import deque

import numpy as np
from gymnasium.spaces import Box
from pydantic import PositiveInt

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import (
    Actions,
    BatchedEnv,
    BatchedWrapper,
    Observations,
    Transition,
    image_space,
)


class FrameStack(BatchedWrapper):
    """Concatenates `frames` frames, `skip` steps apart, along the channel axis, oldest first.

    At the start of an episode, the stack is filled with copies of the first frame.
    """

    TRANSIENT = ("history",)  # It belongs to the current episodes, so checkpoints leave it out.

    def __init__(self, env: BatchedEnv, frames: PositiveInt = 2, skip: PositiveInt = 1) -> None:
        super().__init__(env)
        space = image_space(env)
        low, high = np.tile(space.low, frames), np.tile(space.high, frames)
        self.observation_space = Box(low, high, dtype=space.low.dtype.type)
        self.span, self.skip = (frames - 1) * skip + 1, skip

    def reset(self) -> Observations:
        first = self.env.reset()
        self.history = deque((first.copy() for _ in range(self.span)), maxlen=self.span)
        return self.stacked()

    def step(self, actions: Actions) -> Transition:
        frames, rewards, ends = self.env.step(actions)
        self.history.append(frames.copy())
        for earlier in self.history:
            earlier[ends] = frames[ends]
        return self.stacked(), rewards, ends

    def stacked(self) -> Observations:
        # Stack single channels: `np.concatenate` copies 3 bytes at a time and is 4 times slower.
        parts = list(self.history)[:: self.skip]
        return np.stack([each[..., c] for each in parts for c in range(each.shape[-1])], axis=-1)


register_wrapper("frame_stack", FrameStack)
